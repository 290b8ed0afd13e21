"""Events to the Responses event sequence, or to one response."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from tokenway.core.conversation import Json, parse_arguments
from tokenway.core.errors import TokenwayError
from tokenway.core.events import CallStart, Content, Reasoning
from tokenway.core.sampling import Sampling
from tokenway.formats.reader import ContentTokens
from tokenway.pipeline.choice import Choice
from tokenway.pipeline.job import Job
from tokenway.protocols.blocks_writer import Block, BlockWriter, ReplyTokens
from tokenway.protocols.responses.ids import Place, new_token, pack, response_id
from tokenway.protocols.responses.items import SchemaFormat
from tokenway.protocols.responses.request import ResponsesBody
from tokenway.protocols.responses.tools import (
    AnyTool,
    CustomTool,
    FunctionTool,
    Namespace,
    SearchTool,
    declared_by,
)
from tokenway.protocols.tools import INPUT
from tokenway.protocols.writer import ReplyContext, openai_error

_FAILURE_CODES = ("context_length_exceeded", "rate_limit_exceeded")
"""Codex acts on these. It retries after any other."""
_AS_SENT = """
instructions max_output_tokens max_tool_calls metadata parallel_tool_calls previous_response_id
prompt_cache_key safety_identifier
""".split()
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class ResponsesWriter(BlockWriter[ResponsesBody]):
    def __init__(self, body: ResponsesBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.token = new_token()
        self.is_stored = False
        """Whether the response says that it is, or will be."""
        self.store_error: Json | None = None
        """Why a response that was to be stored is not."""
        self._tools = body.declared
        self._has_summary = body.summary is not None
        # The one event name in which OpenAI and Open Responses differ.
        self._thought_event = "reasoning" if context.is_open_responses else "reasoning_text"
        self._echo = _echo(body, job.choices[0].sampling, context)
        self._logprobs = _TextLogprobs(self.tokens, job.choices[0])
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


class _TextLogprobs:
    """The `logprobs` of an `output_text`, which are those of the tokens that spell it.

    They are kept apart from the items, which are stored and repeated in heartbeats.
    """

    def __init__(self, tokens: ReplyTokens, choice: Choice) -> None:
        self._tokens = tokens
        self._choice = choice
        if tokens.wants_logprobs:
            choice.reader.follow_content()
        self._spans: dict[int, tuple[int, int]] = {}
        """For each message, by its place in the output, its characters among all the content."""
        self._length = 0

    @property
    def _content(self) -> ContentTokens | None:
        """A choice that is sampled again gets a new reader."""
        return self._choice.reader.content_tokens

    def extend(self, index: int, text: str) -> Iterable[Json]:
        """Returns those of the new text."""
        if self._content is None:
            return []
        start, self._length = self._length, self._length + len(text)
        self._spans[index] = (self._spans.get(index, (start,))[0], self._length)
        return self._tokens.logprobs_at(self._content.between(start, self._length))

    def of_item(self, index: int) -> Iterable[Json]:
        if self._content is None:
            return []
        return self._tokens.logprobs_at(self._content.between(*self._spans[index]))

    def in_item(self, index: int, item: Json) -> Json:
        if index not in self._spans:
            return item
        return item | {"content": [item["content"][0] | {"logprobs": self.of_item(index)}]}


def _echo(body: ResponsesBody, sampling: Sampling, context: ReplyContext) -> Json:
    """How it was asked for, with the values that were used. Open Responses requires all fields."""
    reasoning = body.reasoning_options
    return {
        **{name: getattr(body, name) for name in _AS_SENT},
        **{
            name: getattr(sampling if getattr(body, name) is None else body, name)
            for name in _SAMPLING
        },
        "background": False,
        "service_tier": "default",
        "top_logprobs": body.top_logprobs if body.wants_logprobs else 0,
        "truncation": "disabled"
        if (body.truncation or context.truncation) == "disabled"
        else "auto",
        "reasoning": {
            "effort": reasoning.effort or body.reasoning_effort,
            "summary": body.summary,
            "mode": reasoning.mode and "standard",
            "context": reasoning.context and "auto",
        },
        "text": {"format": _format(body, context), "verbosity": "medium"},
        "tools": [_tool(tool) for tool in body.tools if any(declared_by(tool))],
        "tool_choice": _tool_choice(body),
    }


def _format(body: ResponsesBody, context: ReplyContext) -> Json:
    wanted = body.text.format
    if not isinstance(wanted, SchemaFormat):
        return {"type": wanted.type if wanted else "text"}
    fields = wanted.model_dump(by_alias=True) | {"strict": bool(wanted.strict)}
    # OpenAI's types require the schema here, and those of Open Responses allow only null.
    return fields | {"schema": None} if context.is_open_responses else fields


def _tool(tool: AnyTool) -> Json:
    if isinstance(tool, Namespace):
        members = [_tool(each.tool) for each in declared_by(tool) if each]
        return tool.model_dump(exclude_unset=True, exclude={"tools"}) | {"tools": members}
    return tool.model_dump(exclude_unset=not isinstance(tool, FunctionTool))


def _tool_choice(body: ResponsesBody) -> str | Json:
    if isinstance(asked := body.tool_choice, str):
        return asked
    if asked.type == "allowed_tools":
        tools = [tool.model_dump(exclude_none=True) for tool in asked.tools if tool.flat_name]
        return {"type": asked.type, "mode": asked.mode, "tools": tools}
    kind = "function" if asked.type == "tool" else asked.type
    return {"type": kind, "name": asked.name, "namespace": asked.namespace}
