"""The bodies that go to a vLLM server, and the replies that come back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from tokenway.core.conversation import Image, Json
from tokenway.core.errors import (
    GenerationFailed,
    Interrupted,
    InvalidRequest,
    Overloaded,
    TokenwayError,
)
from tokenway.core.sampling import Logprob, PackedLogprobs
from tokenway.engines.base import EngineRequest, Step, WeightSpan
from tokenway.engines.replicas.http import Body, NotConnected
from tokenway.engines.vllm_params import check_finish, refusal, sampling_params, to_logprob

TOKEN_ROUTE = "/inference/v1/generate"
_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_PIECE = 1 << 18
_UNWATCHED_TOKENS = 16
"""In each event but the first, for a reply that is not streamed."""
_FULL = ("currently busy", "backlog limit")
"""A full vLLM answers 503, as a broken one does, and only the message tells them apart."""
_RANK = re.compile(r"data.parallel.rank \d+ is ")
BROKEN = (OSError, ValueError, LookupError, TypeError, AttributeError)
"""What a failed connection raises, or a reply of another shape than vLLM's."""


class NotReached(Interrupted):
    """The request never got to the replica's engine, so it cannot have harmed it."""


class NoSuchRank(NotReached):
    """The replica does not have the data-parallel rank that was asked for."""


class Paused(Interrupted):
    """The replica takes no request until it is resumed."""


class ErrorReply(Interrupted):
    """The replica reported an error, which may be the request's alone."""


class ImpossibleIds(Interrupted):
    def __init__(self) -> None:
        super().__init__("A replica sent token ids that the model does not have.")


class Frontend(NamedTuple):
    """From a replica's /v1/models."""

    model: str = ""
    is_rust: bool = False


def request_body(request: EngineRequest, tag: str | None, frontend: Frontend) -> tuple[str, Body]:
    """The route and the body."""
    params = sampling_params(request.sampling)
    if tag is not None:
        params["structured_outputs"] = {"structural_tag": tag}
    ids = np.frombuffer(request.prompt, dtype=np.uint32)
    body: Json = {"priority": request.priority}
    if request.adapter:
        body["model"] = request.adapter
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    if request.sampling.prompt_logprobs is None:  # A stream has no field for them.
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if frontend.is_rust and request.sampling.logit_bias:
        # Its token route cannot read the keys of logit_bias; its completions route can.
        if request.grammar is not None or request.images:
            raise InvalidRequest(
                "With vLLM's Rust frontend, logit_bias cannot go with a grammar or images.",
                "logit_bias",
            )
        body |= params | {"prompt": ids, "add_special_tokens": False}
        body.setdefault("model", frontend.model)
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body["return_weight_versions"] = True
        return "/v1/completions", orjson.dumps(body, option=_OPTIONS)
    if not request.is_watched:
        params["stream_interval"] = _UNWATCHED_TOKENS
    body |= {
        "request_id": request.id,
        "token_ids": ids,
        "sampling_params": params | {"detokenize": False},
        "reasoning_ended": True,
    }
    if request.images:
        start = orjson.dumps(body | {"return_token_ids": True}, option=_OPTIONS)
        return TOKEN_ROUTE, _with_images(start, request.images)
    return TOKEN_ROUTE, orjson.dumps(body, option=_OPTIONS)


def rank_header(rank: int | None) -> str:
    return "" if rank is None else f"x-data-parallel-rank: {rank}\r\n"


def _with_images(body: bytes, images: Sequence[Image]) -> Iterator[bytes]:
    """In pieces, so that the choices of a request do not each hold a copy of its images."""
    yield body.removesuffix(b"}") + b',"content_parts":['
    for place, image in enumerate(images):
        yield b"," * bool(place) + b'{"type":"image_url","url":"'
        for start in range(0, len(image.url), _PIECE):  # A data: URL needs no escapes.
            yield image.url[start : start + _PIECE].encode()
        yield b'"}'
    yield b"]}"


def failure(status: Any, reply: Any) -> TokenwayError:
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    details = error if isinstance(error, dict) else {}
    message = str(details.get("message") or f"status {status}")
    if status == 400 and _RANK.search(message):
        return NoSuchRank(message)
    if status in (400, 413, 422):
        return refusal(message, details.get("param"))
    if status == 429 or (status == 503 and any(words in message for words in _FULL)):
        return Overloaded(f"The engine is full: {message}")
    if status == 503 and "is paused" in message:
        return Paused(message)
    return ErrorReply(f"A replica failed ({message}).")


def broken(error: Exception) -> Interrupted:
    if isinstance(error, NotConnected):
        return NotReached(f"A replica cannot be reached ({type(error.__cause__).__name__}).")
    return Interrupted(f"A replica failed ({type(error).__name__}).")


def slim_logprob(fields: Json) -> Any:
    """An `object_hook` that keeps only the numbers of a prompt's logprob entry."""
    is_entry = "logprob" in fields and "token_id" not in fields
    return (fields["logprob"], fields.get("rank")) if is_entry else fields


def _check_ids(ids: Iterable[Any], size: int) -> None:
    for id in ids:
        if type(id) is not int or not 0 <= id < size:
            raise ImpossibleIds


def absorb(step: Step, reply: Json, request: EngineRequest, size: int) -> None:
    """Adds a stream's event, or a whole reply, to a step whose `token_ids` is a list."""
    if error := reply.get("error"):
        raise failure(error.get("code"), reply)
    sampling = request.sampling
    for choice in reply["choices"]:
        ids = choice.get("token_ids") or []
        _check_ids(ids, size)
        if (reason := choice.get("finish_reason")) != "abort":  # What came before that is good.
            check_finish(reason)
        if sampling.logprobs is not None and ids:
            entries = _logprobs(ids, choice, sampling.logprobs)
            _check_ids((id for entry in entries for id, _ in entry.top), size)
            step.logprobs = [*(step.logprobs or ()), *entries]
        step.token_ids += ids  # type: ignore[operator]
        if reason:
            step.weight_versions = _weight_spans(choice.get("weight_versions"))
            step.finish = check_finish(reason)
        if (count := sampling.prompt_logprobs) is not None:
            rows = reply.get("prompt_logprobs") or choice.get("prompt_logprobs") or [None]
            step.prompt_logprobs = _prompt_logprobs(request, rows[1:], count, size)
    if request.images and (expanded := reply.get("prompt_token_ids")):
        step.prompt_tokens = len(expanded)
    if usage := reply.get("usage"):
        step.prompt_tokens = usage["prompt_tokens"]
        step.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def _weight_spans(reported: Any) -> list[WeightSpan] | None:
    """None for any other form than vLLM's, which is no reason to fail the request."""
    spans: list[WeightSpan] = []
    for span in reported if isinstance(reported, list) else ():
        match span:
            case {"version": str(version), "start": int(start), "end": int(end)}:
                spans.append(WeightSpan(version, start, end))
            case _:
                return None
    return spans or None


def _logprobs(ids: list[int], choice: Json, count: int) -> list[Logprob]:
    reported = choice["logprobs"]
    if "content" in reported:
        rows = [
            [(entry["token_id"], entry["logprob"]) for entry in (own, *own["top_logprobs"])]
            for own in reported["content"]
        ]
    else:
        rows = [
            [(id, own), *((int(key.partition(":")[2]), value) for key, value in top.items())]
            for id, own, top in zip(
                ids, reported["token_logprobs"], reported["top_logprobs"], strict=True
            )
        ]
    return [to_logprob(id, row, count) for id, row in zip(ids, rows, strict=True)]


def _prompt_logprobs(
    request: EngineRequest, rows: list[Json], count: int, size: int
) -> PackedLogprobs:
    if len(rows) != len(request.prompt) - 1:
        raise GenerationFailed("The replica returned no prompt logprobs.")
    scores = PackedLogprobs()
    for id, row in zip(request.prompt[1:], rows, strict=True):
        _check_ids(ids := list(map(int, row)), size)
        values = (logprob for logprob, _ in row.values())
        scores.append(to_logprob(id, zip(ids, values, strict=True), count, row[str(id)][1]))
        row.clear()  # Freeing them all at once would hold the GIL.
    return scores
