"""The request fields that every protocol has, and their names among protocols and servers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tokenway.config.settings import Truncation
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, UnsupportedParameter

T = TypeVar("T")
K = TypeVar("K")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that reports its first bad item, not a million of them."""
Entries = Annotated[dict[K, T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0, strict=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Texts = Annotated[
    str | Items[TokenId] | Items[str] | Items[Items[TokenId]], Field(union_mode="left_to_right")
]
"""A text or its ids, or a list of either."""

_WIDEST_SEED = 9223372036854776000
"""OpenAI's specification has the bounds of 64 bits as JavaScript rounds them."""
_Seed = Annotated[
    int,
    Field(ge=-_WIDEST_SEED, le=_WIDEST_SEED),
    AfterValidator(lambda seed: (seed + 2**63) % 2**64 - 2**63),
]
ReplyLimit = Annotated[int, Field(ge=-1, lt=2**63)]
"""-1 is no limit, as with llama.cpp."""
Budget = Annotated[ReplyLimit | None, AfterValidator(lambda count: None if count == -1 else count)]

Alternatives = Annotated[int, Field(ge=-1, lt=2**31)]
"""How many logprobs a token has beside its own, up to --max-logprobs. -1 is every token's."""

_Spellings = Mapping[str, Sequence[str]]
"""By the pipeline's name for a field, the request's names for it. The first that is set counts."""

OTHER_LIMITS = ("max_new_tokens", "n_predict")
"""The reply limit's names in TGI and llama.cpp."""
_TAKEN_AS = {
    **dict.fromkeys(OTHER_LIMITS, ("max_tokens", "max_completion_tokens", "max_output_tokens")),
    "repeat_penalty": ("repetition_penalty",),
}
_SPELLINGS: _Spellings = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens", *OTHER_LIMITS),
    "stop": ("stop", "stop_sequences"),
    "tools": ("tools", "functions"),
    "tool_choice": ("tool_choice", "function_call"),
    "thinking_token_budget": (
        "thinking_token_budget",
        "thinking.budget_tokens",
        "reasoning.max_tokens",
        "thinking_budget",
    ),
    "reasoning.effort": ("reasoning.effort", "reasoning", "input", "messages"),
    "reasoning.enabled": ("reasoning.enabled", "reasoning"),
    "reasoning.summary": ("reasoning.summary", "reasoning.generate_summary"),
    "reasoning_effort": (
        "reasoning_effort",
        "reasoning.effort",
        "output_config.effort",
        "think",
        "reasoning",
        "chat_template_kwargs",
        "input",
        "messages",
    ),
}
_WITH_OPTIONS = {"thinking", "reasoning", "output_config", "text", "sampling_params"}
"""The objects whose members have a dotted name among the spellings."""

_UNSET: tuple[Any, ...] = (False, "", [], {})
# Parameters of OpenAI, vLLM and others that would change a result, with the values that would not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        chat_template documents prompt_embeds functions function_call structural_tag
        logits_processors lora_path
        """.split(),
        _UNSET,
    ),
    "web_search_options": (),
}
"""Without these, a reply would be to another question, or from another model."""
_NOT_GENERATED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ("suffix", "use_beam_search", "logprob_token_ids", "vllm_xargs", "moderation"), _UNSET
    ),
    "modalities": (["text"], []),
}
"""Without these, a reply would pass for one that it is not."""
_LEFT_OUT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        audio guided_whitespace_pattern repetition_detection mm_processor_kwargs media_io_kwargs
        kv_transfer_params ec_transfer_params watermarking
        """.split(),
        _UNSET,
    ),
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
    "verbosity": ("medium",),
}
"""A reply is useful without these. A protocol that has a field of the name honours it."""
_OVERRULED: dict[str, tuple[Any, ...]] = {
    "extra_body": _UNSET,
    "max_new_tokens": (0,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
}
"""These are translated, so one is still there only if another field has a different value."""


_SAMPLING = """
temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty
logit_bias seed min_tokens stop_token_ids ignore_eos routed_experts_prompt_start
""".split()


def as_list(texts: Texts, field: str) -> Sequence[str | Sequence[int]]:
    if isinstance(texts, str):
        return [texts]
    if not texts:
        raise InvalidRequest(f"The {field} is empty.", field)
    return [texts] if isinstance(texts[0], int) else texts


class Body(BaseModel):
    """Unknown fields are ignored, unless they are known to change the result."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = _UNSUPPORTED
    left_out: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    spellings: ClassVar[_Spellings] = {}
    token_id_fields: ClassVar[Collection[str]] = ("prompt", "tokens")
    advice: ClassVar[Mapping[str, str]] = {
        "chat_template": "Only the operator chooses the template, with --chat-template.",
        "documents": "Put them into a message, or into `chat_template_kwargs`.",
        "structural_tag": "Use `tools` with `strict`, or a grammar in `structured_outputs`.",
        "lora_path": "Name a served adapter as the `model`.",
    }

    model: str | None = Field(default=None, max_length=4096)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        for name in cls.unsupported.keys() & raw.keys():
            if raw[name] not in cls.unsupported[name]:
                raise UnsupportedParameter(
                    f"`{name}` is not supported. {cls.advice.get(name, '')}".strip(), name
                )
        return raw

    def note_left_out(self, raw: Mapping[str, Any], adjustments: Adjustments) -> None:
        """`raw` is the body as it was sent."""
        for name in sorted(self.left_out.keys() & raw.keys()):
            is_set = raw[name] is not None and raw[name] not in self.left_out[name]
            if is_set and name not in self.model_fields_set:
                adjustments.add(name, f"`{name}` is not supported.")

    def own_name(self, field: str) -> str:
        """This request's name for a field that the pipeline names as chat completions does."""
        return field

    def forget_input(self) -> None:
        """Once the prompt is ids, a request that runs for long need not hold its history."""
        for name in self.model_fields_set & {"messages", "input", "prompt", "system", "token_ids"}:
            setattr(self, name, [])


class GenerationBody(Body):
    unsupported = {**Body.unsupported, **_NOT_GENERATED}
    left_out = _LEFT_OUT
    spellings = _SPELLINGS
    advice = {
        **Body.advice,
        "suffix": "On /v1/completions, write the model's own fill-in-the-middle tokens, with the "
        "text before and after the gap, into `prompt`.",
        "use_beam_search": "Leave it out to sample, or set `temperature` to 0.",
        "logprob_token_ids": "Ask for enough `top_logprobs`, or score each text as a prompt.",
        "vllm_xargs": "Send the request to vLLM itself, or leave it out.",
        "moderation": "Nothing is moderated here. Leave it out, and check the text yourself.",
        "modalities": 'A reply is only text, so ask for ["text"].',
    }

    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: Entries[Count, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: _Seed | None = None
    min_tokens: Count | None = None
    stop_token_ids: Items[TokenId] | None = None
    ignore_eos: bool | None = None
    routed_experts_prompt_start: Count | None = None
    """The first position whose routed experts the reply has, if the engine tells them."""
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    prompt_cache_key: str | None = None
    """Requests with the same key go to the same replica."""
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    truncation: Truncation | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_best_of(cls, raw: Any) -> Any:
        """The best `n` of `n` are all of them."""
        if raw.get("best_of") not in (None, 0, 1, raw.get("n")):
            raise UnsupportedParameter(
                "`best_of` is not supported. Ask for that many choices with `n`, and pick by their "
                "logprobs.",
                "best_of",
            )
        return raw

    def note_left_out(self, raw: Mapping[str, Any], adjustments: Adjustments) -> None:
        super().note_left_out(raw, adjustments)
        for name in sorted(_OVERRULED.keys() & raw.keys()):
            if raw[name] not in (None, *_OVERRULED[name]):
                adjustments.add(name, f"`{name}` differs from this protocol's own field for it.")

    def settle_alternatives(self, most: int, vocabulary_size: int) -> None:
        """Turns -1 into a number, and refuses one that is too large. `most` may be -1 too."""
        for name in sorted(self.model_fields_set & {"logprobs", "top_logprobs", "prompt_logprobs"}):
            if type(asked := getattr(self, name)) is not int:
                continue
            count, field = vocabulary_size if asked == -1 else asked, self.own_name(name)
            if count > most >= 0:
                raise InvalidRequest(
                    f"`{field}` asks for {count} alternatives, and this server's limit is {most}. "
                    "Ask for fewer, or raise --max-logprobs.",
                    field,
                )
            if count > vocabulary_size:
                raise InvalidRequest(
                    f"`{field}` is more than the model's {vocabulary_size} tokens. "
                    "-1 asks for all.",
                    field,
                )
            setattr(self, name, count)

    def task_fields(self, **sampling: Any) -> dict[str, Any]:
        """The arguments for `Task` that these fields decide."""
        sampling |= {name: getattr(self, name) for name in _SAMPLING}
        if sampling.get("max_tokens") == -1:
            del sampling["max_tokens"]
        return {
            "sampling": {name: value for name, value in sampling.items() if value is not None},
            "is_streamed": self.stream,
            "cache_salt": self.cache_salt,
            "cache_key": self.prompt_cache_key,
            "priority": self.priority,
            "truncation": self.truncation,
        }


class ConversationBody(GenerationBody):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thinking_token_budget: Budget = None
    include_reasoning: bool = True
    replay: Literal["template", "append_only"] = "template"
    """Under --replay, `append_only` keeps even the turns that the template would rewrite."""

    def task_fields(self, **sampling: Any) -> dict[str, Any]:
        return super().task_fields(**sampling) | {
            "thinking_budget": self.thinking_token_budget,
            "include_reasoning": self.include_reasoning,
            "append_only": self.replay == "append_only",
        }


def as_sent(spellings: _Spellings, raw: Json) -> dict[str, str]:
    """The request's name for each field that it has under another than the pipeline's."""
    values = dict(raw)
    for outer in _WITH_OPTIONS & raw.keys():
        if isinstance(options := raw[outer], dict):
            values |= {f"{outer}.{name}": value for name, value in options.items()}
    found = {}
    for name, others in spellings.items():
        if given := [other for other in others if values.get(other) is not None]:
            # Some clients write 0 or an empty list for a field that they do not use.
            used = [other for other in given if values[other] or values[other] is False]
            if (own := (used or given)[0]) != name:
                found[name] = own
    return found


def without_wrapper(raw: Json) -> Json:
    """An SDK adds the fields of `extra_body` to the body. Other clients send it as it is."""
    if not isinstance(extra := raw.get("extra_body"), dict):
        return raw
    fields = {name: value for name, value in raw.items() if value is not None}
    overruled = {name: value for name, value in extra.items() if fields.get(name, value) != value}
    return extra | fields | {"extra_body": overruled}


def with_common_names(raw: Json) -> Json:
    """Renames what every protocol takes. A field that loses to another value keeps its name."""
    fields = dict(raw)
    if fields.get("n_predict") == -2:  # The rest of the context.
        fields["n_predict"] = -1
    for other, names in _TAKEN_AS.items():
        if (value := fields.get(other)) is not None:
            given = [fields[name] for name in names if fields.get(name) is not None]
            if not given:
                fields[names[0]] = value
            if not given or value in given:
                del fields[other]
    first, second = (fields.get(name) for name in _SPELLINGS["stop"])
    first, second = ([each] if isinstance(each, str) else each for each in (first, second))
    if isinstance(first, list) and isinstance(second, list):
        fields["stop"] = fields["stop_sequences"] = first if first == second else first + second
    return fields
