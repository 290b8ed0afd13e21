"""The protocols that generate, each as its three parts. Nothing here knows HTTP."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError, UnknownModel
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Task
from tokenway.protocols.chat import convert as chat
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.chat.writer import ChatWriter
from tokenway.protocols.completions import request as completions
from tokenway.protocols.completions.writer import CompletionWriter
from tokenway.protocols.fields import GenerationBody
from tokenway.protocols.messages import convert as messages
from tokenway.protocols.messages.request import MessagesBody
from tokenway.protocols.messages.writer import MessagesWriter, anthropic_error
from tokenway.protocols.responses import convert as responses
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.writer import ResponsesWriter
from tokenway.protocols.writer import Writer, openai_error


class Endpoint(NamedTuple):
    schema: type[GenerationBody]
    to_task: Callable[[Any, ModelFormat], Task]
    writer: type[Writer[Any]]
    summary: str


CHAT = Endpoint(ChatBody, chat.to_task, ChatWriter, "Create a chat completion")
MESSAGES = Endpoint(MessagesBody, messages.to_task, MessagesWriter, "Create an Anthropic message")
ENDPOINTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": Endpoint(
        completions.CompletionBody,
        completions.to_task,
        CompletionWriter,
        "Complete raw text or ids",
    ),
    "/v1/responses": Endpoint(
        ResponsesBody, responses.to_task, ResponsesWriter, "Create a response"
    ),
    "/v1/messages": MESSAGES,
}


# The pipeline names fields as chat completions does.
_RESPONSES_FIELDS = {
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


def error_body(path: str, error: TokenwayError) -> Json:
    if path == "/v1/responses" and error.param and error.code != "unsupported_parameter":
        error.param = _RESPONSES_FIELDS.get(error.param.partition("[")[0], error.param)
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)


def check_model(wanted: str | None, served: str) -> None:
    if wanted not in (None, "", served):
        raise UnknownModel(f"The model {wanted!r} does not exist here; {served!r} does.", "model")
