"""The bodies that go to a vLLM server, and the replies and events that come back."""

import base64
import io
import re
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import orjson

from tokenway.core.conversation import Json
from tokenway.core.errors import (
    Aborted,
    GenerationFailed,
    Interrupted,
    InvalidRequest,
    Overloaded,
    Paused,
    TokenwayError,
)
from tokenway.core.sampling import Logprob, PackedLogprobs
from tokenway.engines.base import EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.dialect import (
    BROKEN,
    ErrorReply,
    Misinformed,
    broken,
)
from tokenway.engines.replicas.http import Body
from tokenway.engines.replicas.wire import (
    JSON_OPTIONS,
    UNWATCHED_TOKENS,
    check_ids,
    weight_spans,
    with_images,
)
from tokenway.engines.vllm_params import check_finish, refusal, sampling_params, to_logprob
from tokenway.formats.model_format import Purpose
from tokenway.tokens.encoder import to_ids

TOKEN_ROUTE = "/inference/v1/generate"
_FULL = ("currently busy", "backlog limit")
"""A full vLLM answers 503, as a broken one does, and only the message tells them apart."""
_RANK = re.compile(r"data.parallel.rank \d+ is ")


class NoSuchRank(Misinformed):
    """The replica does not have the data-parallel rank that was asked for."""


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
        return "/v1/completions", orjson.dumps(body, option=JSON_OPTIONS)
    if not request.is_watched:
        params["stream_interval"] = UNWATCHED_TOKENS
    body |= {
        "request_id": request.id,
        "token_ids": ids,
        "sampling_params": params | {"detokenize": False},
        "reasoning_ended": True,
    }
    if request.images:
        start = orjson.dumps(body | {"return_token_ids": True}, option=JSON_OPTIONS)
        opening = b'{"type":"image_url","url":'
        return TOKEN_ROUTE, with_images(start, b"content_parts", request.images, opening, b"}")
    return TOKEN_ROUTE, orjson.dumps(body, option=JSON_OPTIONS)


def rank_header(rank: int | None) -> str:
    return "" if rank is None else f"x-data-parallel-rank: {rank}\r\n"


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


def slim_logprob(fields: Json) -> Any:
    """An `object_hook` that keeps only the numbers of a prompt's logprob entry."""
    is_entry = "logprob" in fields and "token_id" not in fields
    return (fields["logprob"], fields.get("rank")) if is_entry else fields


def absorb(step: Step, reply: Json, request: EngineRequest, size: int) -> None:
    """Adds a stream's event, or a whole reply, to a step whose `token_ids` is a list."""
    if error := reply.get("error"):
        raise failure(error.get("code"), reply)
    sampling = request.sampling
    for choice in reply["choices"]:
        ids = choice.get("token_ids") or []
        check_ids(ids, size)
        if (reason := choice.get("finish_reason")) != "abort":  # What came before that is good.
            check_finish(reason)
        if sampling.logprobs is not None and ids:
            entries = _logprobs(ids, choice, sampling.logprobs)
            check_ids((id for entry in entries for id, _ in entry.top), size)
            step.logprobs = [*(step.logprobs or ()), *entries]
        step.token_ids += ids  # type: ignore[operator]
        if ids and (masks := choice.get("sampling_mask")) is not None:
            if len(masks) != len(ids):
                raise ValueError("the masks are not those of the tokens")
            step.sampling_masks = [*(step.sampling_masks or ()), *map(to_ids, masks)]
        if experts := choice.get("routed_experts"):
            step.routed_experts = [np.load(io.BytesIO(base64.b64decode(experts)))]
        if reason:
            step.weight_versions = weight_spans(choice.get("weight_versions"))
            step.finish = check_finish(reason)
        if (count := sampling.prompt_logprobs) is not None:
            rows = reply.get("prompt_logprobs") or choice.get("prompt_logprobs") or [None]
            step.prompt_logprobs = _prompt_logprobs(request, rows[1:], count, size)
    if request.images and (expanded := reply.get("prompt_token_ids")):
        step.prompt_tokens = len(expanded)
    if usage := reply.get("usage"):
        step.prompt_tokens = usage["prompt_tokens"]
        step.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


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
        check_ids(ids := list(map(int, row)), size)
        values = (logprob for logprob, _ in row.values())
        scores.append(to_logprob(id, zip(ids, values, strict=True), count, row[str(id)][1]))
        row.clear()  # Freeing them all at once would hold the GIL.
    return scores


_IDS = b'"token_ids":['


class TokenStream:
    """Whatever has arrived makes one step, so tokens merge only when we are behind."""

    def __init__(
        self,
        request: EngineRequest,
        size: int,
        inbox: Inbox,
        on_token: Callable[[], None],
        complete: Callable[[Step], None] = lambda step: None,
    ) -> None:
        self._request = request
        self._size = size
        self._inbox = inbox
        self._on_token = on_token
        self._complete = complete
        self._stop_ids = request.sampling.stop_token_ids
        self._tokens_left = request.sampling.max_tokens or sys.maxsize
        self._step = Step([])
        self._rest = b""
        self._has_failed = False
        self._around_id: tuple[bytes, bytes] | None = None
        """The text before and after the id in an event that held one token and nothing else."""

    def feed(self, data: bytes) -> None:
        if self._around_id:
            before, after = self._around_id
            digits = data[len(before) : -len(after)]
            is_alike = data.startswith(before) and data.endswith(after)
            is_number = is_alike and len(digits) < 9 and digits.isdigit()
            token_id = int(digits) if is_number else self._size
            if token_id < self._size and self._tokens_left > 1 and token_id not in self._stop_ids:
                self._tokens_left -= 1
                self._on_token()
                if not self._inbox.offer(token_id):
                    self._inbox.put(Step([token_id]))
                return
        try:
            if not self._has_failed:
                self._parse(data)
        except Aborted as error:
            if self._step.weight_versions or self._step.routed_experts:  # Of the tokens so far.
                self._hand_over()
            self.fail(error)
        except (TokenwayError, *BROKEN) as error:
            self.fail(error if isinstance(error, TokenwayError) else broken(error))

    def _parse(self, data: bytes) -> None:
        step, data = self._step, self._rest + data
        was_empty, self._around_id = step == Step([]), None
        *lines, self._rest = data.split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                absorb(step, orjson.loads(line[6:]), self._request, self._size)
        # The last token waits for the weights' versions and the usage, which follow at once.
        ids = step.token_ids
        if not ids or step.finish or ids[-1] in self._stop_ids or len(ids) == self._tokens_left:
            return
        token_id = ids[0]
        if was_empty and not self._rest and step == Step([token_id]) and data.count(_IDS) == 1:
            before, found, after = data.partition(b"%b%d]" % (_IDS, token_id))
            self._around_id = (before + _IDS, b"]" + after) if found else None
        self._hand_over()

    def _hand_over(self) -> None:
        step, self._step = self._step, Step([])
        if step.token_ids:
            self._tokens_left -= len(step.token_ids)
            self._on_token()
        self._complete(step)
        self._inbox.put(step)

    def end(self) -> None:
        if self._has_failed or not self._step.finish:
            self.fail(Interrupted("A replica closed the stream before its end."))
        else:
            self._hand_over()

    def fail(self, error: TokenwayError) -> None:
        if not self._has_failed:
            self._has_failed, self._around_id = True, None
            self._inbox.fail(error)


class PoolingCall(NamedTuple):
    route: str
    body: bytes
    size: int


def pooling_calls(request: PoolingRequest, purpose: Purpose, model: str) -> Iterator[PoolingCall]:
    """Their results, one after another, are those of the request's inputs."""
    shared: Json = {"model": request.adapter or model, "priority": request.priority}
    if request.cache_salt:
        shared["cache_salt"] = request.cache_salt
    if request.dimensions:
        shared["dimensions"] = request.dimensions
    if purpose == "embed":
        inputs = [input.ids.tolist() for input in request.inputs]
        body = {"input": inputs, "encoding_format": "base64", "add_special_tokens": False}
        yield PoolingCall("/v1/embeddings", orjson.dumps(shared | body), len(inputs))
        return
    # A long query is cut to another length for each document.
    pairs = (input.texts for input in request.inputs if input.texts)
    for query, run in groupby(pairs, lambda pair: pair[0]):
        documents = [document for _, document in run]
        body = {"query": query, "documents": documents, "return_documents": False}
        yield PoolingCall("/v1/rerank", orjson.dumps(shared | body), len(documents))


def vectors_in(reply: Json, count: int) -> list[Vector]:
    if "results" in reply:
        found = {item["index"]: [item["relevance_score"]] for item in reply["results"]}
    else:
        found = {item["index"]: item["embedding"] for item in reply["data"]}
    return [_vector(found[index]) for index in range(count)]


def _vector(numbers: str | list[float]) -> Vector:
    if isinstance(numbers, str):
        return np.frombuffer(base64.b64decode(numbers), "<f4")
    return np.array(numbers, np.float32)
