"""vLLM's own request fields."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from pydantic_core import from_json

from tokenway.core.adjustments import Adjustments
from tokenway.core.errors import InvalidRequest, UnsupportedParameter
from tokenway.parsers.constraint import AnswerFormat
from tokenway.protocols.fields import Alternatives, Items, TokenId
from tokenway.protocols.loose import Schema

_LONGEST_SCHEMA_TEXT = 1 << 20


def _from_text(schema: Any) -> Any:
    """vLLM also takes a schema as a string, which the limits on a body's JSON have not seen."""
    if not isinstance(schema, str):
        return schema
    if len(schema) > _LONGEST_SCHEMA_TEXT:
        raise ValueError(f"as a string, a schema has at most {_LONGEST_SCHEMA_TEXT} characters")
    return from_json(schema, allow_inf_nan=False) if schema else None


SchemaOrText = Annotated[Schema, BeforeValidator(_from_text)]


class StructuredOutputs(BaseModel):
    json_: SchemaOrText = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    """In EBNF, as llama.cpp and xgrammar read it, or in Lark's syntax."""
    structural_tag: Any = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None

    def formats(self, adjustments: Adjustments) -> list[AnswerFormat]:
        field = "structured_outputs"
        if self.structural_tag:
            raise UnsupportedParameter(
                "`structural_tag` is not supported. Use `tools` with `strict`, or a `grammar`.",
                field,
            )
        for name in ("disable_any_whitespace", "whitespace_pattern"):
            if getattr(self, name):
                adjustments.add(f"{field}.{name}", f"`{name}` is not supported.")
        return [
            AnswerFormat(f"{field}.json", "json", self.json_),
            AnswerFormat(
                f"{field}.json_object", "json", {"type": "object"} if self.json_object else None
            ),
            AnswerFormat(f"{field}.regex", "regex", self.regex),
            AnswerFormat(f"{field}.choice", "choice", self.choice),
            AnswerFormat(f"{field}.grammar", "grammar", self.grammar),
        ]


_OTHER_SPELLINGS: dict[str, Literal["json", "regex", "choice", "grammar"]] = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "ebnf": "grammar",
}
"""Those of older vLLM releases, and of llama.cpp and SGLang."""


class VllmFields(BaseModel):
    """Those that change no field of the reply, and so fit any protocol."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    json_schema: SchemaOrText = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None
    bad_words: Items[Annotated[str, Field(max_length=1024)]] | None = None
    allowed_token_ids: Items[TokenId] | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Cut a longer prompt to this many tokens; -1 is the room that the reply leaves."""
    truncation_side: Literal["left", "right"] = "left"

    def with_vllm_fields(self, fields: dict[str, Any], adjustments: Adjustments) -> dict[str, Any]:
        """Adds to the arguments for `Task`."""
        sampling = fields["sampling"]
        if words := self._bad_words():
            sampling["bad_words"] = words
        if self.allowed_token_ids:
            sampling["allowed_token_ids"] = tuple(dict.fromkeys(self.allowed_token_ids))
        return fields | {
            "answer_format": self._answer_format(adjustments),
            "most_prompt_tokens": self.truncate_prompt_tokens,
            "cut_side": self.truncation_side,
        }

    def _bad_words(self) -> tuple[str, ...]:
        words = [word.lstrip() for word in self.bad_words or () if word]
        if not all(words):
            raise InvalidRequest(
                "`bad_words` cannot rule out whitespace alone. Give its token ids a `logit_bias` "
                "of -100.",
                "bad_words",
            )
        return tuple(dict.fromkeys(words))

    def answer_formats(self, adjustments: Adjustments) -> list[AnswerFormat]:
        """Each field that could bind the answer, set or not."""
        formats = self.structured_outputs.formats(adjustments) if self.structured_outputs else []
        return formats + [
            AnswerFormat(name, kind, value)
            for name, kind in _OTHER_SPELLINGS.items()
            if (value := getattr(self, name)) is not None
        ]

    def _answer_format(self, adjustments: Adjustments) -> AnswerFormat | None:
        given = [f for f in self.answer_formats(adjustments) if f.value not in (None, "", [])]
        for other in given[1:]:
            if (other.kind, other.value) != (given[0].kind, given[0].value):
                raise InvalidRequest(
                    f"`{given[0].field}` and `{other.field}` both bind the answer. Send only one.",
                    other.field,
                )
        return given[0] if given else None


class ScoringFields(VllmFields):
    """With those for which only chat and text completions have a place in the reply."""

    prompt_logprobs: Alternatives | None = None
    echo: bool = False
    return_tokens_as_token_ids: bool = False

    def with_vllm_fields(self, fields: dict[str, Any], adjustments: Adjustments) -> dict[str, Any]:
        sampling = fields["sampling"]
        if (count := self.prompt_logprobs) is not None:
            sampling["prompt_logprobs"] = max(count, sampling.get("prompt_logprobs", 0))
        if "prompt_logprobs" in sampling:
            # A scorer slices by position: unasked truncation would corrupt it silently.
            fields["truncation"] = fields["truncation"] or "disabled"
        return super().with_vllm_fields(fields, adjustments) | {"echo": self.echo}
