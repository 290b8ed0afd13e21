"""Events to the Responses event sequence, or to one response."""

import secrets
from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError
from tokenway.core.events import CallStart, Content, Reasoning
from tokenway.pipeline.job import Job
from tokenway.protocols.blocks import Block, BlockWriter
from tokenway.protocols.responses.request import CustomTool, HostedTool, ResponsesBody
from tokenway.protocols.responses.thoughts import pack
from tokenway.protocols.responses.tools import INPUT, declared_tools
from tokenway.protocols.writer import ReplyContext, openai_error

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "top_p",
    "tool_choice",
}
_FAILURE_CODES = ("context_length_exceeded", "rate_limit_exceeded")
"""Codex acts on these. It retries after any other."""


class ResponsesWriter(BlockWriter[ResponsesBody]):
    def __init__(self, body: ResponsesBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self._token = secrets.token_hex(12)
        self._tools = {declared.flat_name: declared for declared in declared_tools(body.tools)}
        self._sequence = 0
        self._item: Json = {}
        self._echo = body.model_dump(include=_ECHOED, by_alias=True)
        self._echo["tools"] = [
            tool.model_dump(exclude_unset=True)
            for tool in body.tools
            if not isinstance(tool, HostedTool)
        ]
        self._echo["text"] = {"format": {"type": "text"}} | body.text.model_dump(
            by_alias=True, exclude_none=True
        )

    def _event(self, kind: str, **fields: Any) -> None:
        self.emit({"type": kind, "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _item_event(self, kind: str, block: Block, **fields: Any) -> None:
        if not isinstance(block.start, CallStart):
            fields["content_index"] = 0
        self._event(
            f"response.{kind}", item_id=self._item["id"], output_index=block.index, **fields
        )

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "store": False,
            "previous_response_id": None,
            "output": self.closed_blocks,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._echo,
            **fields,
        }

    @property
    def _is_cut_off(self) -> bool:
        return self.finish is not None and self.finish.reason == "length"

    def whole(self) -> Json:
        usage = self.job.usage()
        return self._response(
            "incomplete" if self._is_cut_off else "completed",
            incomplete_details={"reason": "max_output_tokens"} if self._is_cut_off else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                    **self.prompt_notes(),
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        )

    def opening(self) -> bytes:
        self._event("response.created", response=self._response("in_progress"))
        return self.heartbeat()

    def heartbeat(self) -> bytes:
        self._event("response.in_progress", response=self._response("in_progress"))
        return self.take_frames()

    def closing(self) -> bytes:
        response = self.whole()
        self._event(f"response.{response['status']}", response=response)
        return self.take_frames()

    def failure(self, error: TokenwayError) -> bytes:
        # Codex reads the first event; the OpenAI SDKs raise on the second.
        code = error.code if error.code in _FAILURE_CODES else "server_error"
        cause = {"code": code, "message": error.message}
        self._event("response.failed", response=self._response("failed", error=cause))
        self._event(
            "error",
            code=error.code,
            message=error.message,
            param=error.param,
            **openai_error(error),
        )
        return self.take_frames()

    def open(self, block: Block) -> None:
        match block.start:
            case Reasoning():
                prefix, fields = "rs", {"type": "reasoning", "summary": [], "content": []}
            case Content():
                prefix, fields = "msg", {"type": "message", "role": "assistant", "content": []}
            case CallStart():
                prefix, fields = "fc", self._call_fields(block.start)
        self._item = {
            "id": f"{prefix}_{self._token}{block.index}",
            "status": "in_progress",
            **fields,
        }
        self._event("response.output_item.added", output_index=block.index, item=self._item)
        if not isinstance(block.start, CallStart):
            self._item_event("content_part.added", block, part=_part(block))

    def _call_fields(self, call: CallStart) -> Json:
        declared = self._tools.get(call.name)
        fields: Json = {"call_id": call.id, "name": declared.tool.name if declared else call.name}
        if declared and declared.namespace:
            fields["namespace"] = declared.namespace.name
        if declared and isinstance(declared.tool, CustomTool):
            return {"type": "custom_tool_call", **fields, "input": ""}
        return {"type": "function_call", **fields, "arguments": ""}

    def extend(self, block: Block, text: str) -> None:
        match self._item["type"]:
            case "reasoning":
                self._item_event("reasoning_text.delta", block, delta=text)
            case "message":
                self._item_event("output_text.delta", block, delta=text, logprobs=[])
            case "function_call":
                self._item_event("function_call_arguments.delta", block, delta=text)

    def close(self, block: Block) -> Json:
        item, text, is_whole = self._item, block.text, not self._is_cut_off
        if isinstance(block.start, CallStart):
            is_whole = block.values() is not None
            if not text:  # Clients would run a call with empty arguments.
                self.extend(block, text := "{")
        match item["type"]:
            case "function_call":
                item["arguments"] = text
                self._item_event(
                    "function_call_arguments.done", block, name=item["name"], arguments=text
                )
            case "custom_tool_call":  # Its input is known only once the JSON around it is whole.
                value = (block.values() or {}).get(INPUT)
                item["input"] = value if isinstance(value, str) else text
                self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
                self._item_event("custom_tool_call_input.done", block, input=item["input"])
            case kind:
                item["content"] = [part := _part(block)]
                if kind == "reasoning" and "reasoning.encrypted_content" in self.body.include:
                    item["encrypted_content"] = pack(text)
                logprobs: Json = {"logprobs": []} if kind == "message" else {}
                self._item_event(f"{part['type']}.done", block, text=text, **logprobs)
                self._item_event("content_part.done", block, part=part)
        item["status"] = "completed" if is_whole else "incomplete"
        self._event("response.output_item.done", output_index=block.index, item=item)
        return item


def _part(block: Block) -> Json:
    if isinstance(block.start, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
