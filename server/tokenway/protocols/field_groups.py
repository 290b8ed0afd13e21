"""Groups of request fields that some protocols share: vLLM's, OpenAI's, and those for tokens."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PrivateAttr
from pydantic_core import from_json

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import ResponseFormat
from tokenway.core.errors import InvalidRequest, UnsupportedParameter
from tokenway.formats.reader import TextRules
from tokenway.grammars.schema import KEYWORDS
from tokenway.parsers.constraint import AnswerFormat
from tokenway.protocols.fields import Alternatives, GenerationBody, Items, PositiveCount, TokenId
from tokenway.protocols.loose import Nested, Schema
from tokenway.protocols.thinking import ThinkingBody

_LONGEST_SCHEMA_TEXT = 1 << 20
_DEFAULT_NAME = "response"


def _from_text(schema: Any) -> Any:
    """vLLM also takes a schema as a string, which the limits on a body's JSON have not seen."""
    if not isinstance(schema, str):
        return schema
    if len(schema) > _LONGEST_SCHEMA_TEXT:
        raise ValueError(f"as a string, a schema has at most {_LONGEST_SCHEMA_TEXT} characters")
    return from_json(schema, allow_inf_nan=False) if schema else None


_SchemaOrText = Annotated[Schema, BeforeValidator(_from_text)]


class StructuredOutputs(BaseModel):
    json_: _SchemaOrText = Field(default=None, alias="json")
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
    guided_json: _SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    json_schema: _SchemaOrText = None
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


class TokenFields(BaseModel):
    """As chat completions has them."""

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def wants_logprobs(self) -> bool:
        """`top_logprobs` alone asks for them too."""
        return self.logprobs if "logprobs" in self.model_fields_set else self.top_logprobs > 0

    def logprob_sampling(self, adjustments: Adjustments) -> dict[str, Any]:
        if self.top_logprobs and not self.wants_logprobs:
            adjustments.add("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
        return {"logprobs": self.top_logprobs} if self.wants_logprobs else {}


class StreamOptions(BaseModel, frozen=True):  # pydantic copies a default that is not frozen.
    include_usage: bool | None = None


class ChoicesBody(VllmFields, GenerationBody):
    """What chat and text completions share."""

    n: PositiveCount = 1
    stop: str | Items[str] = Field(
        default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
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

    def text_rules(self) -> TextRules:
        # Harnesses pad their stop lists with empty strings, which can match nothing.
        stops = filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)
        return TextRules(
            tuple(stops), self.include_stop_str_in_output, not self.skip_special_tokens
        )


def _or_default_name(name: Any) -> Any:
    return _DEFAULT_NAME if name is None else name


class NamedSchema(BaseModel):
    name: Annotated[str, BeforeValidator(_or_default_name)] = _DEFAULT_NAME
    description: str | None = None
    schema_: Schema = Field(default=None, alias="schema")

    def response_format(self) -> ResponseFormat:
        return ResponseFormat(self.schema_, self.name, self.description)


def _as_named(raw: Any) -> Any:
    """The schema itself often stands where it belongs one level down, beside a name."""
    is_bare = isinstance(raw, dict) and "schema" not in raw and not KEYWORDS.isdisjoint(raw)
    return {"schema": raw} if is_bare or isinstance(raw, bool) else raw


class SchemaFormat(Nested):
    type: Literal["json_schema"]
    json_schema: Annotated[NamedSchema, BeforeValidator(_as_named)]

    def response_format(self) -> ResponseFormat:
        return self.json_schema.response_format()


class PlainFormat(BaseModel):
    type: Literal["text", "json_object"]
    schema_: Schema = Field(default=None, alias="schema")
    """llama.cpp takes a schema here."""

    def response_format(self) -> ResponseFormat | None:
        return ResponseFormat(self.schema_) if self.type == "json_object" else None


class TranslatedBody(TokenFields, VllmFields, ThinkingBody):
    """What Messages and Responses share: they also take the fields of chat completions."""

    unsupported = {**ThinkingBody.unsupported, "n": (0, 1), "prompt_logprobs": (), "echo": (False,)}
    advice = {
        **ThinkingBody.advice,
        "n": "A reply here has one choice. Repeat the request, or use /v1/chat/completions.",
        "prompt_logprobs": "A reply here has no place for them. Use /v1/chat/completions.",
        "echo": "A reply here has only the new text. Use /v1/chat/completions.",
    }

    _overruled: list[str] = PrivateAttr()
    """Other protocols' fields that differ from this one's own."""

    def note_left_out(self, raw: Mapping[str, Any], adjustments: Adjustments) -> None:
        super().note_left_out(raw, adjustments)
        for field in self._overruled:
            adjustments.add(field, f"`{field}` differs from this protocol's own field for it.")

    def generation_fields(self, max_tokens: int | None, adjustments: Adjustments) -> dict[str, Any]:
        """The arguments for `Task` that say how to sample."""
        fields = self.task_fields(max_tokens=max_tokens, **self.logprob_sampling(adjustments))
        return self.with_vllm_fields(fields, adjustments)
