"""The turns of a request as messages, and the changes to the tools that they hold."""

from collections.abc import Iterator
from dataclasses import replace

from tokenway.core.adjustments import Adjustments, document_note
from tokenway.core.conversation import Message, Part, ToolCall
from tokenway.core.data_urls import as_data_url
from tokenway.protocols.attachments import (
    file_part,
    foreign_item,
    foreign_part,
    image_part,
    no_content,
    only_named,
)
from tokenway.protocols.messages.blocks import (
    AnyBlock,
    Compaction,
    DocumentBlock,
    ImageBlock,
    InnerBlock,
    SearchResult,
    TextBlock,
    ThinkingBlock,
    ToolChange,
    ToolDefinition,
    ToolReference,
    ToolResult,
    ToolUse,
)
from tokenway.protocols.messages.request import Turn
from tokenway.protocols.tools import as_failure
from tokenway.protocols.unions import Foreign


class History:
    def __init__(self, adjustments: Adjustments) -> None:
        self._adjustments = adjustments
        self.added: list[ToolDefinition] = []
        """The tools that are defined in the history."""
        self.offered: dict[str, bool] = {}
        """The tools that the history loads or withdraws."""

    def messages(self, turn: Turn, index: int) -> Iterator[Message]:
        at = f"messages[{index}].content"
        if not isinstance(turn.content, list):
            yield Message(
                turn.role, (no_content(at, "") if turn.content is None else turn.content,)
            )
            return
        message, after_text = Message(turn.role), False
        is_assistants = turn.role == "assistant"
        for block in turn.content:
            if isinstance(block, ToolResult) and turn.role == "user":
                yield self._result(block, at)
            elif isinstance(block, ToolUse) and is_assistants:
                self.offered.setdefault(block.name, True)
                message = replace(message, calls=(*message.calls, _call(block)))
            elif isinstance(block, ThinkingBlock) and is_assistants:
                reasoning = (message.reasoning or "") + block.thinking
                message = replace(message, reasoning=reasoning or None)
            elif isinstance(block, TextBlock) and is_assistants and not after_text:
                # A text that a thought or a call interrupted is still one text.
                message = message.with_more((block.text,))
            elif isinstance(block, Foreign) and is_assistants:  # The work of a hosted tool.
                note = foreign_item(block.fields, at, self._adjustments)
                message = replace(message, parts=(*message.parts, note))
            else:
                message = replace(message, parts=(*message.parts, *self._parts(block, at)))
            after_text = not isinstance(block, ToolUse | ThinkingBlock)
        if message.parts or is_assistants or not turn.content:
            yield message

    def _result(self, block: ToolResult, at: str) -> Message:
        content = block.content or ""
        parts: tuple[Part, ...] = (
            (content,)
            if isinstance(content, str)
            else tuple(part for inner in content for part in self._parts(inner, at))
        )
        result = Message("tool", parts, call_id=block.tool_use_id)
        return as_failure(result) if block.is_error or block.status == "failed" else result

    def _parts(self, block: AnyBlock | InnerBlock, at: str) -> list[Part]:
        match block:
            case TextBlock():
                return [block.text]
            case ImageBlock(source=source) if source.data is not None:
                return [image_part(as_data_url(source.data, source.media_type), at)]
            case ImageBlock(source=source):
                url, name = source.url, source.file_id
                return [image_part(url, at) if url else only_named("an image", name, at)]
            case DocumentBlock():
                return [*filter(None, [block.context]), *self._document(block, at)]
            case SearchResult():
                text = "\n".join([block.source, *(inner.text for inner in block.content)])
                return [document_note(text, block.title)]
            case ToolReference():
                self.offered[block.tool_name] = True
                return [block.tool_name]
            case ToolChange():
                self._change_tools(block, at)
                return []
            case Compaction():
                for change in block.tool_changes or ():
                    self._change_tools(change, at)
                return [block.content] if block.content else []
            case Foreign():
                return [foreign_part(block.fields, at, self._adjustments)]
        return [foreign_item(block.model_dump(), at, self._adjustments)]

    def _document(self, block: DocumentBlock, at: str) -> list[Part]:
        source = block.source
        if source.type == "text":
            return [document_note(source.data or "", block.title)]
        if isinstance(source.content, str):
            return [document_note(source.content, block.title)]
        if source.content is not None:
            parts = [part for inner in source.content for part in self._parts(inner, at)]
            text = "\n".join(part for part in parts if isinstance(part, str))
            others = [part for part in parts if not isinstance(part, str)]
            return [document_note(text, block.title), *others]
        name = block.title or source.file_id
        url = as_data_url(source.data, source.media_type) if source.data else source.url
        return [file_part(url, name, at)]

    def _change_tools(self, change: ToolChange, at: str) -> None:
        tool = change.tool
        if tool.definition:
            self.added.append(tool.definition)
        name = tool.definition.name if tool.definition else tool.name
        if tool.type.startswith("mcp_") or (tool.definition and tool.definition.is_hosted):
            self._adjustments.add(at, f"`{at}` names a tool that the server would have to run.")
        elif name:
            self.offered[name] = change.type == "tool_addition"


def _call(block: ToolUse) -> ToolCall:
    if isinstance(block.input, str):
        return ToolCall.parse(block.id, block.name, block.input)
    return ToolCall.of(block.id, block.name, block.input or {})
