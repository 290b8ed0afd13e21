"""Events to the Responses event sequence, or to one response."""

import time
from functools import partial
from typing import Any

from tokenway.core.conversation import Json, parse_arguments
from tokenway.core.errors import TokenwayError
from tokenway.core.events import CallStart, Content, Reasoning
from tokenway.pipeline.job import Job
from tokenway.protocols.blocks import Block, BlockWriter
from tokenway.protocols.responses.echo import echo
from tokenway.protocols.responses.ids import Place, new_token, response_id
from tokenway.protocols.responses.logprobs import TextLogprobs
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.thoughts import pack
from tokenway.protocols.responses.tools import CustomTool, SearchTool
from tokenway.protocols.tools import INPUT
from tokenway.protocols.writer import ReplyContext, openai_error

_FAILURE_CODES = ("context_length_exceeded", "rate_limit_exceeded")
"""Codex acts on these. It retries after any other."""


class ResponsesWriter(BlockWriter[ResponsesBody]):
    def __init__(self, body: ResponsesBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.token = new_token()
        self.is_stored = False
        self.store_error: Json | None = None
        """Why a response that was to be stored is not."""
        """Whether the response says that it is, or will be."""
        self._tools = body.declared
        self._has_summary = body.summary is not None
        # The one event name in which OpenAI and Open Responses differ.
        self._thought_event = "reasoning" if context.is_open_responses else "reasoning_text"
        self._echo = echo(body, job.choices[0].sampling, context)
        self._logprobs = TextLogprobs(self.tokens, job.choices[0])
        self._sequence = 0
        self._item: Json = {}
        self._completed_at: int | None = None

    def _event(self, kind: str, **fields: Any) -> None:
        self.emit({"type": kind, "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _item_event(self, kind: str, block: Block, **fields: Any) -> None:
        if not isinstance(block.start, CallStart):
            fields["content_index"] = 0
        self._event(
            f"response.{kind}", item_id=self._item["id"], output_index=block.index, **fields
        )

    def _summary_event(self, kind: str, block: Block, **fields: Any) -> None:
        """Some clients show no reasoning but a summary, so the reasoning is its own summary."""
        if self._has_summary and isinstance(block.start, Reasoning):
            place = {"item_id": self._item["id"], "output_index": block.index, "summary_index": 0}
            self._event(f"response.reasoning_summary_{kind}", **place, **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": response_id(self.token),
            "object": "response",
            "created_at": self.created,
            "completed_at": self._completed_at,
            "model": self.model_name,
            "status": status,
            "store": self.is_stored,
            **({"store_error": self.store_error} if self.store_error else {}),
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
        usage, malformed = self.job.usage(), self.finish.malformed if self.finish else ()
        if not (self._is_cut_off or self._completed_at):
            self._completed_at = int(time.time())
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
            **({"malformed": malformed} if malformed else {}),
        )

    def whole_with_tokens(self) -> Json:
        output = [self._logprobs.in_item(at, item) for at, item in enumerate(self.closed_blocks)]
        return super().whole_with_tokens() | {"output": output}

    def opening(self) -> bytes:
        self._event("response.created", response=self._response("in_progress"))
        return self.heartbeat()

    def heartbeat(self) -> bytes:
        self._event("response.in_progress", response=self._response("in_progress"))
        return self.take_frames()

    def closing(self) -> bytes:
        response = self.whole_with_tokens()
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
            "id": Place(self.token, block.index).item_id(prefix),
            "status": "in_progress",
            **fields,
        }
        self._event("response.output_item.added", output_index=block.index, item=self._item)
        if not isinstance(block.start, CallStart):
            self._item_event("content_part.added", block, part=_part(block))
            self._summary_event("part.added", block, part=_summary(""))

    def _call_fields(self, call: CallStart) -> Json:
        declared = self._tools.get(call.name)
        tool = declared.tool if declared else None
        fields: Json = {"call_id": call.id}
        if isinstance(tool, SearchTool):
            return {"type": "tool_search_call", **fields, "execution": "client", "arguments": {}}
        fields["name"] = tool.name if tool else call.name
        if declared and declared.namespace:
            fields["namespace"] = declared.namespace.name
        if isinstance(tool, CustomTool):
            return {"type": "custom_tool_call", **fields, "input": ""}
        return {"type": "function_call", **fields, "arguments": ""}

    def extend(self, block: Block, text: str) -> None:
        match self._item["type"]:
            case "reasoning":
                self._item_event(f"{self._thought_event}.delta", block, delta=text)
                self._summary_event("text.delta", block, delta=text)
            case "message":
                logprobs = self._logprobs.extend(block.index, text)
                self._item_event("output_text.delta", block, delta=text, logprobs=logprobs)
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
            case "tool_search_call":
                item["arguments"] = parse_arguments(text)
            case "reasoning":
                item["content"] = [part := _part(block)]
                item["summary"] = [_summary(text)] if self._has_summary else []
                if "reasoning.encrypted_content" in self.body.include:
                    item["encrypted_content"] = pack(text)
                self._item_event(f"{self._thought_event}.done", block, text=text)
                self._item_event("content_part.done", block, part=part)
                self._summary_event("text.done", block, text=text)
                self._summary_event("part.done", block, part=_summary(text))
            case "message":
                item["content"] = [part := _part(block)]
                logprobs = partial(self._logprobs.of_item, block.index)
                self._item_event("output_text.done", block, text=text, logprobs=logprobs())
                self._item_event("content_part.done", block, part=part | {"logprobs": logprobs()})
        item["status"] = "completed" if is_whole else "incomplete"
        self._event(
            "response.output_item.done",
            output_index=block.index,
            item=self._logprobs.in_item(block.index, item),
        )
        return item


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _part(block: Block) -> Json:
    if isinstance(block.start, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
