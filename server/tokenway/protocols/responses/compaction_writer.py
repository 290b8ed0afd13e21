"""A summary as a compaction item: in a response, or at the end of a compacted history."""

from collections.abc import Iterator
from typing import cast

from tokenway.core.conversation import Json, Message
from tokenway.pipeline.job import Job
from tokenway.pipeline.summaries import SummaryJob
from tokenway.protocols.blocks_writer import Block
from tokenway.protocols.responses.compaction import Compaction
from tokenway.protocols.responses.ids import Place
from tokenway.protocols.responses.items import ToolsItem, UpdateItem
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.writer import ResponsesWriter
from tokenway.protocols.writer import ReplyContext


def writer_for(body: ResponsesBody, job: Job, context: ReplyContext) -> ResponsesWriter:
    return (CompactionWriter if body.compacts else ResponsesWriter)(body, job, context)


class CompactionWriter(ResponsesWriter):
    """For a request that ends in a `compaction_trigger`. Its output is that one item."""

    def open(self, block: Block) -> None:
        id = Place(self.token, block.index).item_id("cmp")
        self._item = {"id": id, "type": "compaction", "encrypted_content": ""}
        self._event("response.output_item.added", output_index=block.index, item=self._item)

    def extend(self, block: Block, text: str) -> None:
        place = {"item_id": self._item["id"], "output_index": block.index}
        self._event("response.compaction.compacting", **place)

    def close(self, block: Block) -> Json:
        job = cast(SummaryJob, self.job)
        self._compaction = Compaction.of(block.text, job.context_length)
        if job.is_cut_off:
            self._item["status"] = "incomplete"
        self._item["encrypted_content"] = self._compaction.packed()
        self._event("response.output_item.done", output_index=block.index, item=self._item)
        return self._item

    def whole_with_tokens(self) -> Json:
        return self.whole()


class CompactedHistoryWriter(CompactionWriter):
    """For /v1/responses/compact, whose output is all that the next request needs of the past."""

    def whole(self) -> Json:
        response, history = super().whole(), cast(SummaryJob, self.job).history
        kept = self._compaction.kept(history[self.body.instructions is not None :])
        items = [*map(_as_change, self.body.changes), *(i for m in kept for i in _as_items(m))]
        output = [
            item | {"id": Place(self.token, index, is_input=True).item_id(prefix)}
            for index, (prefix, item) in enumerate(items)
        ]
        return {name: response[name] for name in ("id", "created_at", "usage")} | {
            "object": "response.compaction",
            "output": [*output, self._item],
        }


def _as_change(item: ToolsItem | UpdateItem) -> tuple[str, Json]:
    """Tools that a search has found stay, though the search does not."""
    fields = item.model_dump(exclude_unset=True, by_alias=True)
    if isinstance(item, UpdateItem):
        return "item", fields
    tools = fields.get("tools", [])
    return "item", {"type": "additional_tools", "role": "developer", "tools": tools}


def _as_items(message: Message) -> Iterator[tuple[str, Json]]:
    """Each with the prefix of its id."""
    done = {"status": "completed"}
    for call in message.calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield "fc", {"type": "function_call", **fields, **done}
    if not message.calls:
        texts = [part for part in message.parts if isinstance(part, str)]
        content = [{"type": "input_text", "text": text} for text in texts]
        yield "msg", {"type": "message", "role": message.role, "content": content, **done}
