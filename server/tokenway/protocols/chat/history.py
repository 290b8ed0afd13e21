"""The messages of a request, with what other APIs and proxies leave in them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Image, Message, Part, ToolCall
from tokenway.protocols.attachments import file_part, foreign_item, unseen
from tokenway.protocols.fields import Items
from tokenway.protocols.tools import INPUT
from tokenway.protocols.unions import Foreign, by_type

_MEDIA = {"audio": "audio", "video": "a video", "image": "an image"}


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Thought(BaseModel):
    """A content part, or an entry of `reasoning_details` or `thinking_blocks`."""

    thinking: str | Items[TextPart] | None = None
    text: str | None = None
    summary: Any = None

    def joined(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.text for part in self.thinking)
        return self.thinking or self.text or (self.summary if isinstance(self.summary, str) else "")


class ThinkingPart(Thought):
    type: Literal["thinking", "redacted_thinking", "reasoning"]


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str


class File(BaseModel):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class FilePart(BaseModel):
    type: Literal["file"]
    file: File


def _as_parts(content: Any) -> Any:
    """Clients also send one bare part, strings in a list, and a tool's result as plain JSON."""
    if content is None or isinstance(content, str):
        return content
    items = content if isinstance(content, list) else [content]
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    if all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in parts):
        return parts
    return json.dumps(content, ensure_ascii=False)


AnyPart = Annotated[
    TextPart | RefusalPart | ThinkingPart | ImagePart | FilePart | Foreign, by_type()
]


class CalledFunction(BaseModel):
    name: str | None = None
    arguments: Any = None
    """A string of JSON, or the object itself."""


class CalledCustom(BaseModel):
    name: str | None = None
    input: str = ""


class PastCall(BaseModel):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Items[AnyPart] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    reasoning_details: Items[Thought] | None = None
    thinking_blocks: Items[Thought] | None = None
    refusal: str | None = None
    audio: Any = None
    tool_calls: Items[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


def to_message(message: ChatMessage, index: int, adjustments: Adjustments) -> Message:
    at = f"messages[{index}]"
    content = message.refusal if message.content is None else message.content
    is_assistants = message.role == "assistant"
    if isinstance(content, list):
        shown = (p for p in content if not (is_assistants and isinstance(p, ThinkingPart)))
        parts = tuple(_part(part, f"{at}.content", adjustments) for part in shown)
    else:
        parts = () if content is None else (content,)
    if message.audio:
        parts += (unseen("audio", None, f"{at}.audio", adjustments),)
    calls = [_call(call) for call in message.tool_calls or ()]
    if message.function_call:
        calls.append(_call(PastCall(function=message.function_call)))
    if is_assistants:
        reasoning = _reasoning(message, at, adjustments)
        return Message("assistant", parts, reasoning, tuple(calls), name=message.name)
    if content is None and message.role not in ("tool", "function"):
        adjustments.add(f"{at}.content", f"`{at}.content` is missing.")
    for call in calls:
        item = {"type": "tool_call", "name": call.name, "arguments": call.values}
        parts += (foreign_item(item, f"{at}.tool_calls", adjustments),)
    role = "tool" if message.role == "function" else message.role
    return Message(role, parts, call_id=message.tool_call_id, name=message.name)


def _reasoning(message: ChatMessage, at: str, adjustments: Adjustments) -> str | None:
    """Proxies send one thought under several names."""
    if message.reasoning and message.reasoning_content not in (None, "", message.reasoning):
        adjustments.add(
            f"{at}.reasoning_content", f"`{at}.reasoning` differs from `reasoning_content`."
        )
    if text := message.reasoning or message.reasoning_content or message.thinking:
        return text
    content = message.content if isinstance(message.content, list) else ()
    parts: list[Thought] = [part for part in content if isinstance(part, ThinkingPart)]
    thoughts = parts or message.thinking_blocks or message.reasoning_details or ()
    return "".join(thought.joined() for thought in thoughts) or None


def _part(part: AnyPart, field: str, adjustments: Adjustments) -> Part:
    match part:
        case TextPart() | RefusalPart():
            return part.text
        case ThinkingPart():
            return part.joined()
        case ImagePart(image_url=image):
            return Image(image if isinstance(image, str) else image.url)
        case FilePart(file=file):
            return file_part(file.file_data, file.filename or file.file_id, field, adjustments)
    for word, kind in _MEDIA.items():
        if word in part.type:
            return unseen(kind, None, field, adjustments)
    return foreign_item(part.fields, field, adjustments)


def _call(call: PastCall) -> ToolCall:
    if call.custom:
        return ToolCall.of(call.id or "", call.custom.name or "", {INPUT: call.custom.input})
    function = call.function or CalledFunction()
    id, name, arguments = call.id or "", function.name or "", function.arguments
    if isinstance(arguments, dict):
        return ToolCall.of(id, name, arguments)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    return ToolCall.parse(id, name, arguments)
