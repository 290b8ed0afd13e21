"""Vectors to one reply."""

import base64
import secrets
import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Generic, TypeVar

from tokenway.core.conversation import Json
from tokenway.engines.base import Vector
from tokenway.pipeline.job import NUMBER_BYTES
from tokenway.pipeline.pooling import PoolingJob
from tokenway.protocols.embeddings.request import EmbeddingBody, RerankBody
from tokenway.protocols.long_json import LargeItems
from tokenway.protocols.writer import ReplyContext

B = TypeVar("B")


class PoolingWriter(ABC, Generic[B]):
    def __init__(self, body: B, job: PoolingJob, context: ReplyContext) -> None:
        self.body = body
        self.job = job
        self.model_name = context.model_name

    @abstractmethod
    def reply(self, vectors: list[Vector]) -> Json: ...

    def size_of(self, vector: Vector) -> int:
        """About the bytes that writing it makes."""
        return NUMBER_BYTES * len(vector)

    def usage(self) -> Json:
        tokens = self.job.usage().prompt_tokens
        return {"prompt_tokens": tokens, "total_tokens": tokens}


class EmbeddingWriter(PoolingWriter[EmbeddingBody]):
    def reply(self, vectors: list[Vector]) -> Json:
        return {
            "id": f"embd-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            "data": LargeItems(map(self._item, range(len(vectors)), vectors)),
            "usage": self.usage(),
        }

    def _item(self, index: int, vector: Vector) -> Json:
        is_packed = self.body.encoding_format == "base64"
        embedding = (
            base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if is_packed
            else vector.tolist()
        )
        return {"object": "embedding", "index": index, "embedding": embedding}


class RerankWriter(PoolingWriter[RerankBody]):
    def size_of(self, vector: Vector) -> int:
        return self._document_size

    @cached_property
    def _document_size(self) -> int:
        texts = self.body.texts
        return 64 + self.body.return_documents * sum(map(len, texts)) // len(texts)

    def reply(self, vectors: list[Vector]) -> Json:
        scores = [float(vector[0]) for vector in vectors]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = (self._result(index, scores[index]) for index in order[: self.body.top_n or None])
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": self.model_name,
            "usage": self.usage(),
            "results": LargeItems(results),
        }

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.body.return_documents:
            result["document"] = {"text": self.body.texts[index], "multi_modal": None}
        return result
