"""Which protocol a body was written for, where no route says so.

Chat and Messages take each other's fields, so validating a body cannot tell them apart.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.fields import without_wrapper

_CHAT_FIELDS = """
add_generation_prompt continue_final_message frequency_penalty functions logit_bias
max_completion_tokens n parallel_tool_calls presence_penalty reasoning_effort response_format stop
stream_options
""".split()
_CHAT_TURN_FIELDS = ("tool_calls", "tool_call_id", "function_call", "prefix", "partial")
_CHAT_PARTS = ("image_url", "input_audio", "file")
_MESSAGES_FIELDS = """
system stop_sequences output_config output_format context_management mcp_servers
""".split()
_MESSAGES_BLOCKS = ("image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking")


class Recognition(NamedTuple):
    protocol: str
    """`chat`, `responses`, `messages` or `completions`."""
    doubt: str | None = None
    """Why another protocol could be meant, if that would give another prompt."""


def recognise(raw: Any) -> Recognition:
    if not isinstance(raw, dict):
        raise InvalidRequest("The body must be a JSON object.")
    body = {name: value for name, value in without_wrapper(raw).items() if value is not None}
    if "messages" in body:
        return _of_conversation(body)
    if "input" in body or "previous_response_id" in body:
        return Recognition("responses")
    if "prompt" in body:
        return Recognition("completions")
    raise InvalidRequest("The request needs `messages`, `input` or `prompt`.")


def _of_conversation(body: Json) -> Recognition:
    turns = _objects(body["messages"])
    is_chat, is_messages = any(_chat_signs(body, turns)), any(_messages_signs(body, turns))
    if is_chat != is_messages:
        return Recognition("chat" if is_chat else "messages")
    if not turns or turns[-1].get("role") != "assistant":
        return Recognition("chat")
    # Messages demands `max_tokens`, and a chat request seldom ends with the assistant.
    return Recognition(
        "messages" if "max_tokens" in body and not is_chat else "chat",
        "The request could be for chat completions or for Messages. Messages continues the final "
        "assistant message, and chat completions starts a new one after it.",
    )


def _chat_signs(body: Json, turns: list[Json]) -> Iterator[bool]:
    yield any(name in body for name in _CHAT_FIELDS)
    yield isinstance(body.get("tool_choice"), str)
    yield any("function" in tool or "custom" in tool for tool in _objects(body.get("tools")))
    for turn in turns:
        yield turn.get("role") in ("system", "developer", "tool", "function")
        yield any(turn.get(name) for name in _CHAT_TURN_FIELDS)
        yield any(part.get("type") in _CHAT_PARTS for part in _objects(turn.get("content")))


def _messages_signs(body: Json, turns: list[Json]) -> Iterator[bool]:
    yield any(name in body for name in _MESSAGES_FIELDS)
    yield any("input_schema" in tool for tool in _objects(body.get("tools")))
    for turn in turns:
        for block in _objects(turn.get("content")):
            yield block.get("type") in _MESSAGES_BLOCKS or "cache_control" in block


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
