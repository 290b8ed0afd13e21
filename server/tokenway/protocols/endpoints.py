"""The protocols that need an engine, each as its three parts. Nothing here knows HTTP."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError
from tokenway.formats.model_format import PURPOSES, ModelFormat, Purpose
from tokenway.pipeline.task import PoolingTask, Task
from tokenway.protocols import completions, generate, tokenizer
from tokenway.protocols.chat import request as chat
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.chat.writer import ChatWriter
from tokenway.protocols.completions import CompletionWriter
from tokenway.protocols.embeddings import (
    EmbeddingBody,
    EmbeddingWriter,
    PoolingWriter,
    RerankBody,
    RerankWriter,
    to_embedding_task,
    to_rerank_task,
)
from tokenway.protocols.fields import Body
from tokenway.protocols.generate import GenerateBody, GenerateWriter
from tokenway.protocols.messages import request as messages
from tokenway.protocols.messages.request import MessagesBody
from tokenway.protocols.messages.writer import MessagesWriter, anthropic_error
from tokenway.protocols.responses import request as responses
from tokenway.protocols.responses.compaction_writer import CompactedHistoryWriter, writer_for
from tokenway.protocols.responses.request import CompactBody, ResponsesBody
from tokenway.protocols.writer import ReplyContext, Writer, openai_error

AnyWriter = Writer[Any] | PoolingWriter[Any]


class Protocol(NamedTuple):
    schema: type[Body]
    to_task: Callable[[Any, ModelFormat, Adjustments], Task | PoolingTask]
    writer: Callable[[Any, Any, ReplyContext], AnyWriter]
    summary: str
    purposes: tuple[Purpose, ...] = ("generate",)
    """Those of the models that can serve it."""


CHAT = Protocol(ChatBody, chat.to_task, ChatWriter, "Create a chat completion")
COMPLETIONS = Protocol(
    completions.CompletionBody, completions.to_task, CompletionWriter, "Complete raw text or ids"
)
MESSAGES = Protocol(MessagesBody, messages.to_task, MessagesWriter, "Create an Anthropic message")
RESPONSES = Protocol(ResponsesBody, responses.to_task, writer_for, "Create a response")
TOKENIZE = COMPLETIONS._replace(
    schema=tokenizer.TokenizeBody, to_task=tokenizer.to_task, purposes=PURPOSES
)
GENERATE = Protocol(GenerateBody, generate.to_task, GenerateWriter, "Generate ids from ids")
_RERANK = Protocol(RerankBody, to_rerank_task, RerankWriter, "Rank documents", ("rank", "embed"))
ENDPOINTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/responses/compact": Protocol(
        CompactBody, responses.to_task, CompactedHistoryWriter, "Compact a history"
    ),
    "/v1/messages": MESSAGES,
    "/inference/v1/generate": GENERATE,
    "/v1/embeddings": Protocol(
        EmbeddingBody, to_embedding_task, EmbeddingWriter, "Create embeddings", ("embed",)
    ),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _RERANK),
}


def error_body(path: str, error: TokenwayError) -> Json:
    if path.startswith("/v1/responses") and error.param == "messages":  # As an engine has it.
        error.param = "input"
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)
