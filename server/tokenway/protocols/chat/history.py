"""The messages of a request, with what other APIs and proxies leave in them."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Message, Part, Role, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.attachments import (
    file_part,
    foreign_item,
    foreign_part,
    image_part,
    no_content,
    unseen,
)
from tokenway.protocols.chat.tools import AnyTool
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Text, as_output, as_parts
from tokenway.protocols.tools import INPUT, as_failure
from tokenway.protocols.turns import as_calls, as_legacy_call, as_role, as_thought, with_images
from tokenway.protocols.unions import OR_FOREIGN, Foreign, by_type


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: Text


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThinkingPart(BaseModel):
    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: Any = None
    text: Any = None
    summary: Any = None

    def joined(self) -> str:
        return as_thought(self.thinking or self.text or self.summary)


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


class UsePart(BaseModel):
    """This and `ResultPart` are blocks of Messages, which some clients send here."""

    type: Literal["tool_use"]
    id: Text = ""
    name: Text = ""
    input: Any = None


_Shown = TextPart | RefusalPart | ThinkingPart | ImagePart | FilePart
InnerPart = Annotated[_Shown | Foreign, by_type(), OR_FOREIGN]


class ResultPart(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: Text = ""
    content: Annotated[str | Items[InnerPart] | None, BeforeValidator(as_output)] = None
    is_error: bool | None = None


AnyPart = Annotated[_Shown | UsePart | ResultPart | Foreign, by_type(), OR_FOREIGN]


class CalledFunction(BaseModel):
    name: Text = ""
    arguments: Any = Field(default=None, validation_alias=AliasChoices("arguments", "args"))
    """A string of JSON, or the object itself."""


class CalledCustom(BaseModel):
    name: Text = ""
    input: Text = ""


class PastCall(CalledFunction):
    """A name and arguments may stand here, as on Responses, and not in `function`."""

    model_config = ConfigDict(extra="allow")
    id: Text = ""
    type: Text = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @property
    def is_hosted(self) -> bool:
        is_ours = self.type in ("", "function", "custom")
        return not (is_ours or self.function or self.custom or self.name)


_ThoughtText = Annotated[str, BeforeValidator(as_thought)]


def _as_content(content: Any, info: ValidationInfo) -> Any:
    is_result = info.data.get("role") in ("tool", "function")
    return as_output(content) if is_result else as_parts(content)


class ChatMessage(BaseModel):
    role: Annotated[Role | Literal["function"], BeforeValidator(as_role)]
    content: Annotated[str | Items[AnyPart] | None, BeforeValidator(_as_content)] = None
    name: Text | None = None
    reasoning_content: _ThoughtText | None = None
    reasoning: _ThoughtText | None = None
    thinking: _ThoughtText | None = None
    reasoning_details: _ThoughtText | None = None
    thinking_blocks: _ThoughtText | None = None
    refusal: Text | None = None
    audio: Any = None
    tool_calls: Annotated[Items[PastCall] | None, BeforeValidator(as_calls)] = None
    function_call: Annotated[CalledFunction | None, BeforeValidator(as_legacy_call)] = None
    tool_call_id: Text | None = None
    tools: Items[AnyTool] | None = None
    """They join the request's tools."""
    prefix: bool | None = Field(default=None, validation_alias=AliasChoices("prefix", "partial"))
    """On a final assistant message, it means `continue_final_message`."""

    _with_images = model_validator(mode="before")(staticmethod(with_images))

    @cached_property
    def unadjusted(self) -> tuple[Message, ...] | None:
        """What it converts to in any request, unless it is adjusted or names its place."""
        try:
            messages = tuple(to_messages(self, 0, _STRICT))
        except InvalidRequest:
            return None
        return messages if all(message.is_plain for message in messages) else None


_STRICT = Adjustments(strict=True)


def to_messages(message: ChatMessage, index: int, adjustments: Adjustments) -> Iterator[Message]:
    at = f"messages[{index}]"
    content = message.refusal if message.content is None else message.content
    role = "tool" if message.role == "function" else message.role
    results, calls = [], []
    for block in content if isinstance(content, list) else ():
        if isinstance(block, ResultPart):
            results.append(block)
        elif isinstance(block, UsePart):
            calls.append(_call(block.id, block.name, block.input))
    for block in results:
        shown = _parts(block.content, f"{at}.content", adjustments)
        result = Message("tool", shown, call_id=block.tool_use_id or message.tool_call_id)
        yield as_failure(result) if block.is_error else result

    parts = _parts(content, f"{at}.content", adjustments, hides_thoughts=role == "assistant")
    if message.audio:
        parts += (unseen("audio", None, f"{at}.audio"),)
    for call in message.tool_calls or ():
        if call.is_hosted:
            item = call.model_dump(exclude_unset=True)
            parts += (foreign_item(item, f"{at}.tool_calls", adjustments),)
        else:
            calls.append(_past_call(call))
    if legacy := message.function_call:
        calls.append(_call("", legacy.name, legacy.arguments))
    if role == "assistant":
        reasoning = _reasoning(message, at, adjustments)
        yield Message(role, parts, reasoning, tuple(calls), name=message.name)
        return

    for made in calls:
        item = {"type": "tool_call", "name": made.name, "arguments": made.values}
        parts += (foreign_item(item, f"{at}.tool_calls", adjustments),)
    if (results or message.tools) and not any(parts):
        return
    if content is None and role != "tool":
        parts += (no_content(f"{at}.content"),)
    yield Message(role, parts, call_id=message.tool_call_id, name=message.name)


def _reasoning(message: ChatMessage, at: str, adjustments: Adjustments) -> str | None:
    """Proxies send one thought under several names."""
    if message.reasoning and message.reasoning_content not in (None, "", message.reasoning):
        adjustments.add(
            f"{at}.reasoning_content", f"`{at}.reasoning` differs from `reasoning_content`."
        )
    if text := message.reasoning or message.reasoning_content or message.thinking:
        return text
    if isinstance(message.content, list):
        text = "".join(part.joined() for part in message.content if isinstance(part, ThinkingPart))
    return text or message.thinking_blocks or message.reasoning_details or None


def _parts(
    content: str | Sequence[AnyPart] | None,
    field: str,
    adjustments: Adjustments,
    *,
    hides_thoughts: bool = False,
) -> tuple[Part, ...]:
    """Without calls and results, which are not a message's text."""
    if content is None or isinstance(content, str):
        return () if content is None else (content,)
    parts: list[Part] = []
    for part in content:
        match part:
            case TextPart() | RefusalPart():
                parts.append(part.text)
            case ThinkingPart() if not hides_thoughts:
                parts.append(part.joined())
            case ImagePart(image_url=image):
                parts.append(image_part(image if isinstance(image, str) else image.url, field))
            case FilePart(file=file):
                name = file.filename or file.file_id
                parts.append(file_part(file.file_data, name, field))
            case Foreign():
                parts.append(foreign_part(part.fields, field, adjustments))
    return tuple(parts)


def _past_call(call: PastCall) -> ToolCall:
    if call.custom:
        return ToolCall.of(call.id, call.custom.name, {INPUT: call.custom.input})
    function = call.function or call
    return _call(call.id, function.name, function.arguments)


def _call(id: str, name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, dict):
        return ToolCall.of(id, name, arguments)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    return ToolCall.parse(id, name, arguments)
