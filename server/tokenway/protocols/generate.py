"""vLLM's token route, for trainers that bring their own ids: the request, its task, the reply."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasGenerator,
    AliasPath,
    ConfigDict,
    Field,
    model_validator,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.errors import UnsupportedParameter
from tokenway.core.sampling import Logprob
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import TOKEN_BYTES, Job
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols.choices_writer import (
    ChoicesWriter,
    content_of,
    id_label,
    logprob_entries,
)
from tokenway.protocols.field_groups import ChoicesBody, StreamOptions
from tokenway.protocols.fields import Alternatives, Items, TokenId
from tokenway.protocols.long_json import LargeItems, as_array
from tokenway.protocols.writer import FEW_ALTERNATIVES, ReplyContext

_PARAMS = "sampling_params"
_OUTER = """
model request_id token_ids sampling_params output_mode reasoning_ended return_token_ids stream
stream_options cache_salt prompt_cache_key priority truncation
""".split()
"""The body's other fields stand in `sampling_params`."""
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""As in vLLM, a model's own defaults do not hold here: a trainer assumes that nothing is cut."""
_REFUSED_PARAMS = {
    **dict.fromkeys(
        ("logprob_token_ids", "prompt_logprob_token_ids"),
        "Ask for enough `logprobs` or `prompt_logprobs`.",
    ),
    "trace_decode_token_ids": "Add the ids to `token_ids`, and ask for `prompt_logprobs`.",
    "echo": "Set `return_token_ids`, and ask for `prompt_logprobs`.",
    **dict.fromkeys(("extra_args", "aux_session"), "Send the request to vLLM itself."),
}
_LEFT_OUT_PARAMS: dict[str, tuple[Any, ...]] = {
    "thinking_token_budget": (-1,),
    **dict.fromkeys(
        ("repetition_detection", "watermarking", "skip_reading_prefix_cache"), (False,)
    ),
}
_NO_MEDIA = (
    "This route takes only ids. Send images to /v1/chat/completions, with `return_token_ids`."
)
_NULL_IN_REPLY = dict.fromkeys(
    """
    prompt_logprobs prompt_token_id_logprobs prompt_token_ids mm_placeholders mm_hashes metrics
    kv_transfer_params ec_transfer_params
    """.split()
)
_NULL_IN_ENTRY = dict.fromkeys(
    """
    finish_reason stop_reason routed_experts sampling_mask weight_versions aux_objects logprobs
    """.split()
)


def _place_of(name: str) -> str | AliasChoices:
    """A parameter is also found beside `sampling_params`, where the other routes have it."""
    return name if name in _OUTER else AliasChoices(AliasPath(_PARAMS, name), name)


def _nest_params(schema: Json) -> None:
    fields = schema["properties"]
    inner = {name: fields.pop(name) for name in list(fields) if name not in _OUTER}
    fields[_PARAMS]["properties"] = inner


class GenerateStreamOptions(StreamOptions, frozen=True):
    continuous_usage_stats: bool | None = None


class GenerateBody(ChoicesBody):
    model_config = ConfigDict(
        alias_generator=AliasGenerator(validation_alias=_place_of), json_schema_extra=_nest_params
    )
    token_id_fields = ("token_ids",)
    unsupported = {
        **ChoicesBody.unsupported,
        "features": ({},),
        "content_parts": ([],),
        "return_prompt_features": (False,),
        "encode_media_fragment": (),
        "echo": (False,),
        "output_mode": ("tokens", "text"),
    }
    advice = {
        **ChoicesBody.advice,
        **dict.fromkeys(("features", "content_parts"), _NO_MEDIA),
        "output_mode": "It is `tokens` or `text`. For a parsed message, use /v1/chat/completions.",
    }

    token_ids: Annotated[Items[TokenId], Field(min_length=1)]
    """The engine gets them as they are, and no BOS is added."""
    sampling_params: dict[str, Any] = Field(default_factory=dict)
    request_id: str | None = Field(default=None, max_length=1024)
    output_mode: Literal["tokens", "text"] = "tokens"
    reasoning_ended: bool | None = None
    """`structured_outputs` bind from the first token, so beside them it cannot be false."""
    stream_options: GenerateStreamOptions = GenerateStreamOptions()
    max_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    stop: str | Items[str] = Field(default_factory=list)
    logprobs: Alternatives | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_params(cls, raw: Json) -> Json:
        if not isinstance(sent := raw.get(_PARAMS), dict):
            return raw
        for name in filter(sent.get, _REFUSED_PARAMS):
            field = f"{_PARAMS}.{name}"
            raise UnsupportedParameter(
                f"`{field}` is not supported. {_REFUSED_PARAMS[name]}", field
            )
        return raw | {_PARAMS: {name: value for name, value in sent.items() if value is not None}}

    def note_left_out(self, raw: Mapping[str, Any], adjustments: Adjustments) -> None:
        super().note_left_out(raw, adjustments)
        for name in sorted(_LEFT_OUT_PARAMS.keys() & self.sampling_params.keys()):
            if self.sampling_params[name] not in _LEFT_OUT_PARAMS[name]:
                adjustments.add(field := f"{_PARAMS}.{name}", f"`{field}` is not supported.")

    def own_name(self, field: str) -> str:
        return f"{_PARAMS}.{field}" if field in self.sampling_params else field


GenerateBody.spellings = {
    "prompt": ("token_ids",),
    **{name: (f"{_PARAMS}.{name}",) for name in GenerateBody.model_fields if name not in _OUTER},
}


def to_task(body: GenerateBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.task_fields(max_tokens=body.max_tokens, logprobs=body.logprobs)
    fields = body.with_vllm_fields(fields, adjustments)
    fields["sampling"] = _NEUTRAL | fields["sampling"]
    if body.seed == -1:  # vLLM's word for none.
        del fields["sampling"]["seed"]
    fields["truncation"] = body.truncation or "disabled"
    if body.reasoning_ended is False and fields["answer_format"]:
        raise UnsupportedParameter(
            "Here `structured_outputs` bind from the first token. Close the thought in "
            "`token_ids`, or use /v1/chat/completions.",
            "reasoning_ended",
        )
    return Task(RawPrompts([body.token_ids]), n=body.n, rules=body.text_rules(), **fields)


class GenerateWriter(ChoicesWriter[GenerateBody]):
    shows_tokens = True

    def __init__(self, body: GenerateBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        request_id = f"generate-tokens-{body.request_id or secrets.token_hex(8)}"
        self.head = {"request_id": request_id, "output_mode": body.output_mode}
        self._owes_prompt = body.return_token_ids
        self._lengths = [0] * job.n
        self.may_write_much = (
            body.return_token_ids
            or body.prompt_logprobs is not None
            or (body.logprobs or 0) > FEW_ALTERNATIVES
        )

    def size_of(self, delta: Delta) -> int:
        ids = self.job.prompts[0].ids if self._owes_prompt else ()
        return super().size_of(delta) + TOKEN_BYTES * len(ids)

    def opening(self) -> bytes:
        return b""

    def write(self, delta: Delta) -> bytes:
        if not (delta.token_ids or delta.events or delta.finish or delta.prompt_logprobs):
            return b""
        self._lengths[delta.index] += len(delta.token_ids)
        of_prompt = self._of_prompt(delta)
        write = self.long_chunk if of_prompt else self.chunk
        return write(self._entry(delta), usage=self._usage_so_far(delta.index), **of_prompt)

    def heartbeat(self) -> bytes:
        return self.chunk(self._entry(Delta(0, [], [], [])), usage=self._usage_so_far(0))

    def reply(self, deltas: list[Delta]) -> Json:
        return {
            **self.head,
            "model": self.model_name,
            "created": self.created,
            "choices": LargeItems(map(self._entry, deltas)),
            "usage": self.usage(),
            **_NULL_IN_REPLY,
            **self._of_prompt(deltas[0]),
        }

    def _of_prompt(self, delta: Delta) -> Json:
        """Each is sent once."""
        is_scored = not delta.index and (delta.prompt_logprobs or not self.body.stream)
        fields = self.prompt_scores(delta) if is_scored else {}
        if self._owes_prompt:
            fields["prompt_token_ids"], self._owes_prompt = as_array(self.job.prompts[0].ids), False
        return fields

    def _entry(self, delta: Delta) -> Json:
        entry = {
            "index": delta.index,
            "token_ids": as_array(delta.token_ids),
            **_NULL_IN_ENTRY,
            **self.policy_fields(delta),
        }
        if self.body.output_mode == "text":
            entry["text"] = content_of(delta)
        if self.body.logprobs is not None:
            entry["logprobs"] = {"content": self._logprobs(delta)}
        if delta.finish:
            entry["finish_reason"], entry["stop_reason"] = delta.finish.reason, delta.finish.matched
            entry["weight_versions"] = self.job.choices[delta.index].weight_versions
        return entry

    def _logprobs(self, delta: Delta) -> Iterable[Json]:
        if self.body.output_mode == "tokens":
            return as_array(delta.logprobs, _by_id)
        scores = [own._replace(top=_candidates(own)) for own in delta.logprobs]
        return logprob_entries(self.vocabulary, scores, self.label)

    def _usage_so_far(self, index: int) -> Json | None:
        options = self.body.stream_options
        if not (options.include_usage and options.continuous_usage_stats):
            return None
        prompt, output = len(self.job.prompts[0].ids), self._lengths[index]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }


def _candidates(own: Logprob) -> tuple[tuple[int, float], ...]:
    """The sampled token comes first, and then the others among the likeliest."""
    return own[:2], *(other for other in own.top if other[0] != own.token_id)


def _by_id(own: Logprob) -> Json:
    ranks = {id: rank for rank, (id, _) in enumerate(own.top, 1)}
    ranks.setdefault(own.token_id, own.rank)
    top = [
        {"token_id": id, "logprob": logprob, "rank": ranks[id] or None}
        for id, logprob in _candidates(own)
    ]
    # vLLM has dropped `token`, but the client that prime-rl and verifiers use still demands it.
    return {**top[0], "token": id_label(own.token_id), "top_logprobs": top}
