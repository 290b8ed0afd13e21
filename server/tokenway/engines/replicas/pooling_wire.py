"""The bodies that ask a vLLM server to embed or to rank, and the vectors in its replies."""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import orjson

from tokenway.core.conversation import Json
from tokenway.engines.base import PoolingRequest, Vector
from tokenway.formats.model_format import Purpose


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
