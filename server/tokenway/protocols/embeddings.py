"""Embeddings in OpenAI's shape, and reranking in the one that vLLM serves."""

import base64
import secrets
import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BeforeValidator, Field

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.engines.base import Vector
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.job import NUMBER_BYTES
from tokenway.pipeline.pooling import PoolingJob
from tokenway.pipeline.task import PoolingTask
from tokenway.protocols.fields import Body, Count, Items, PositiveCount, Texts, as_list
from tokenway.protocols.long_json import LargeItems
from tokenway.protocols.writer import ReplyContext

B = TypeVar("B")


def _as_mode(truncation: Any) -> Any:
    """Voyage's clients send a boolean."""
    if isinstance(truncation, bool):
        return "auto" if truncation else "disabled"
    return truncation


class _PoolingBody(Body):
    unsupported = {
        "messages": (),
        "padding": ("do_not_pad",),
        "use_activation": (True,),
        "normalize": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "late_chunking": (False,),
        "output_dimension": (),
        "output_dtype": ("float",),
        "prompt_name": ("",),
        **dict.fromkeys(
            ("instruction", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"),
            ("", {}),
        ),
    }
    advice = {
        "messages": "Send the text as `input`.",
        "instruction": "Put it into the query.",
        "output_dimension": "Send it as `dimensions`.",
        "prompt_name": "Put the model's prompt before each text.",
    }

    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**31)
    """Cut longer inputs to this many tokens; -1 is the model's own length."""
    truncation: Annotated[Literal["auto", "disabled"] | None, BeforeValidator(_as_mode)] = None
    """Whether to cut longer inputs to the model's length. By default, --truncation decides."""
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)

    def task_fields(self) -> dict[str, Any]:
        return {
            "most_tokens": self.truncate_prompt_tokens,
            "truncation": self.truncation,
            "cut_side": self.truncation_side,
            "add_special_tokens": self.add_special_tokens,
            "cache_salt": self.cache_salt,
            "priority": self.priority,
        }


class EmbeddingBody(_PoolingBody):
    token_id_fields = ("input",)

    input: Texts
    """Control strings in a text stay text. Ids pass untouched."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    """For a model that was trained to give shorter embeddings."""


def to_embedding_task(
    body: EmbeddingBody, model_format: ModelFormat, adjustments: Adjustments
) -> PoolingTask:
    return PoolingTask(
        as_list(body.input, "input"), dimensions=body.dimensions, **body.task_fields()
    )


def _text_of(document: Any) -> Any:
    """Cohere's and Jina's clients may wrap it."""
    return document["text"] if isinstance(document, dict) and [*document] == ["text"] else document


_Document = Annotated[str, BeforeValidator(_text_of)]


class RerankBody(_PoolingBody):
    query: str
    documents: str | Items[_Document]
    top_n: Count = 0
    """0 is all."""
    return_documents: bool = True
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0

    @property
    def texts(self) -> list[str]:
        return [self.documents] if isinstance(self.documents, str) else self.documents


def to_rerank_task(
    body: RerankBody, model_format: ModelFormat, adjustments: Adjustments
) -> PoolingTask:
    if not body.texts:
        raise InvalidRequest("`documents` is empty.", "documents")
    return PoolingTask(
        body.texts,
        body.query,
        most_query_tokens=body.max_tokens_per_query or None,
        most_document_tokens=body.max_tokens_per_doc or None,
        **body.task_fields(),
    )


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
