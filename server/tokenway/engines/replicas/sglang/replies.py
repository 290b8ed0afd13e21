"""The events and errors that come back from SGLang's /generate."""

import base64
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from tokenway.core.conversation import Json
from tokenway.core.errors import (
    Aborted,
    GenerationFailed,
    Interrupted,
    Overloaded,
    TokenwayError,
)
from tokenway.core.sampling import Experts, Logprob, PackedLogprobs
from tokenway.engines.base import EngineRequest, Step, WeightSpan
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.dialect import (
    BAD_KEY,
    BROKEN,
    ErrorReply,
    Misinformed,
    NotReached,
    broken,
)
from tokenway.engines.replicas.wire import check_ids, weight_spans
from tokenway.engines.vllm_params import refusal, to_logprob
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.encoder import to_ids

_NO_ADAPTER = ("never been loaded", "are not loaded", "LoRA is not enabled")
_UNFINISHED = b'"finish_reason":null'
_BYTES_PER_TOKEN = 4096
"""The most that is parsed for each token, of events that repeat the whole output."""


def failure(status: Any, reply: Any) -> TokenwayError:
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    message = str(
        (error.get("message") if isinstance(error, dict) else error) or f"status {status}"
    )
    if status == 401:
        return NotReached(BAD_KEY)
    if status == 400 and message.startswith("routed_dp_rank="):
        return Misinformed(message)
    if status == 400 and any(words in message for words in _NO_ADAPTER):
        return NotReached("The replica no longer has the adapter.")
    if status in (400, 413, 422):
        return refusal(message, None)
    if status in (429, 503):  # Its queue is full, or the request has waited too long in it.
        return Overloaded(f"The engine is full: {message}")
    return ErrorReply(f"A replica failed ({message}).")


class Output:
    """Makes a step of each event. By default an event repeats all that the earlier ones held."""

    def __init__(self, request: EngineRequest, model_format: ModelFormat, mode: str | None) -> None:
        self._request = request
        self._model_format = model_format
        self._logprobs_mode = mode
        self._length = 0
        self._spans: list[WeightSpan] = []
        self.repeats = False

    def step_of(self, event: Json) -> Step:
        if error := event.get("error"):
            raise failure(error.get("code"), event)
        meta, ids = event["meta_info"], event["output_ids"]
        finish = _finish_of(meta["finish_reason"])
        start, end = self._length, meta["completion_tokens"]
        self.repeats = len(ids) > end - start
        most = self._request.sampling.max_tokens
        if most and (end > most or (end == most and not finish)):  # It was not told of the limit.
            end, finish = most, "length"
        new = slice(start, end) if self.repeats else slice(end - start)
        if len(ids := ids[new]) != end - start:
            raise ValueError("the event's ids are not its new tokens")
        check_ids(ids, self._model_format.vocabulary_size)
        step, self._length = Step(ids, finish=finish), end
        if not start:
            self._add_prompt(step, meta)
        if (count := self._request.sampling.logprobs) is not None and ids:
            step.logprobs = list(self._logprobs(meta, "output", new, count))
            step.logprobs_mode = self._logprobs_mode
            if [entry.token_id for entry in step.logprobs] != ids:
                raise ValueError("the logprobs are not those of the tokens")
        if masks := meta.get("output_token_sampling_mask"):
            step.sampling_masks = [to_ids(mask) for _, mask in zip(ids, masks[new], strict=True)]
        if experts := meta.get("routed_experts"):
            step.routed_experts = [self._experts(experts, meta)]
        step.weight_versions = self._versions(meta, start, end)
        return step

    def _add_prompt(self, step: Step, meta: Json) -> None:
        request = self._request
        step.prompt_tokens, step.cached_tokens = meta["prompt_tokens"], meta.get("cached_tokens")
        if step.prompt_tokens != len(request.prompt) and not request.images:
            raise GenerationFailed("The replica cut the prompt. Leave out --allow-auto-truncate.")
        if (count := request.sampling.prompt_logprobs) is not None:
            step.prompt_logprobs = scores = PackedLogprobs()
            for entry in self._logprobs(meta, "input", slice(1, None), count):
                scores.append(entry)
            if len(scores) != len(request.prompt) - 1:
                raise GenerationFailed("The replica returned no prompt logprobs.")

    def _logprobs(self, meta: Json, side: str, part: slice, count: int) -> Iterator[Logprob]:
        """Each entry is a logprob, an id and a text."""
        own = meta[f"{side}_token_logprobs"][part]
        tops = meta[f"{side}_top_logprobs"][part] if count else [()] * len(own)
        for (value, id, _), top in zip(own, tops, strict=True):
            ids = [entry[1] for entry in top]
            check_ids(ids, self._model_format.vocabulary_size)
            candidates = [*((entry[1], entry[0]) for entry in top), (id, value)]
            yield to_logprob(id, candidates, count, ids.index(id) + 1 if id in ids else None)

    def _experts(self, packed: str, meta: Json) -> Experts:
        end = meta["prompt_tokens"] + meta["completion_tokens"] - 1
        rows = end - (self._request.sampling.routed_experts_prompt_start or 0)
        chosen = self._model_format.files.setting("num_experts_per_tok")
        return np.frombuffer(base64.b64decode(packed), "<i4").reshape(rows, -1, chosen)

    def _versions(self, meta: Json, start: int, end: int) -> list[WeightSpan] | None:
        """Only the last event has spans, so those of a stream that is cut short are our own."""
        if reported := weight_spans(meta.get("weight_versions")):
            return reported
        spans, version = self._spans, meta.get("weight_version")
        if version is None or (spans and spans[-1].version == version):
            return None
        if spans:  # Of the tokens in an event that follows an update, only the last is surely new.
            spans, start = [*spans[:-1], spans[-1]._replace(end=start)], max(start, end - 1)
        self._spans = [*spans, WeightSpan(str(version), start)]
        return self._spans


def _finish_of(reason: Json | None) -> Any:
    """Raises for an abort, whose event is not read: it may repeat a token."""
    match reason:
        case None:
            return None
        case {"type": "stop", "matched": "NaN happened"}:
            raise GenerationFailed("The model's logits were not numbers.")
        case {"type": "stop" | "length" as finish}:
            return finish
        case {"type": "abort", "status_code": int(status)}:
            raise failure(status, reason)
        case {"type": "abort"}:
            raise Aborted("The engine aborted the generation.")
    raise GenerationFailed(f"The engine ended the generation with {reason!r}.")


class EventStream:
    def __init__(self, output: Output, inbox: Inbox, on_step: Callable[[Step], None]) -> None:
        self._output = output
        self._inbox = inbox
        self._on_step = on_step
        self._rest = bytearray()
        self._skipped = 0
        self._has_ended = False

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._rest = self._rest + end, bytearray()
            if line.startswith(b"data: {") and not self._has_ended:
                self._read(line)
        self._rest += rest

    def _read(self, line: bytearray) -> None:
        is_long = len(line) > _BYTES_PER_TOKEN * (self._skipped + 1)
        if self._output.repeats and is_long and _UNFINISHED in line:
            self._skipped += 1  # The next event has all of this one.
            return
        self._skipped = 0
        try:
            step = self._output.step_of(orjson.loads(memoryview(line)[6:]))
        except (TokenwayError, *BROKEN) as error:
            self.fail(error if isinstance(error, TokenwayError) else broken(error))
            return
        self._has_ended = step.finish is not None
        self._on_step(step)
        is_plain = len(step.token_ids) == 1 and step == Step(step.token_ids)
        if not (is_plain and self._inbox.offer(step.token_ids[0])):
            self._inbox.put(step)

    def end(self) -> None:
        self.fail(Interrupted("A replica closed the stream before its end."))

    def fail(self, error: TokenwayError) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._inbox.fail(error)
