"""Events to Anthropic's event sequence, or to one message."""

import hashlib
import secrets

from tokenway.core.conversation import Json
from tokenway.core.errors import ContextOverflow, TokenwayError
from tokenway.core.events import CallStart, Content, Reasoning
from tokenway.pipeline.job import Job
from tokenway.protocols.blocks_writer import Block, BlockWriter
from tokenway.protocols.long_json import dumps
from tokenway.protocols.messages.request import MessagesBody
from tokenway.protocols.writer import ReplyContext, event_frame

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Content: ("text_delta", "text"),
    CallStart: ("input_json_delta", "partial_json"),
}


def anthropic_error(error: TokenwayError) -> Json:
    message = error.message
    if isinstance(error, ContextOverflow):  # Claude Code compacts when it reads these words.
        most = min(error.limit, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum"
    kind = _ERROR_TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "api_error"
    )
    fields: Json = {"type": kind, "message": message}
    if error.param == "thread":  # On this code, the SDKs' tool runners go on without a thread.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


class MessagesWriter(BlockWriter[MessagesBody]):
    def __init__(self, body: MessagesBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._held_call: Block | None = None
        """The SDKs complete partial JSON, so an input is sent once it is known to be whole."""

    def _stop(self) -> Json:
        if self.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        if self.finish.reason == "stop" and self.finish.matched in self.body.stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finish.matched}
        if self.finish.reason == "length" and self.job.usage().output_tokens < self.body.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[self.finish.reason], "stop_sequence": None}

    def _ending(self) -> Json:
        malformed = self.finish.malformed if self.finish else ()
        return self._stop() | ({"malformed": malformed} if malformed else {})

    def _usage(self) -> Json:
        usage = self.job.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            **self.prompt_notes(),
        }

    def whole(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": self.closed_blocks,
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> bytes:
        message = self.whole() | self.tokens.of_prompt()
        return event_frame({"type": "message_start", "message": message}) + self.heartbeat()

    def heartbeat(self) -> bytes:
        if self._held_call:  # The SDKs hide pings from their callers.
            self._piece(self._held_call, "")
        return self.take_frames() + event_frame({"type": "ping"})

    def closing(self) -> bytes:
        changes = self._ending() | self.output_tokens()
        self.emit({"type": "message_delta", "delta": changes, "usage": self._usage()})
        self.emit({"type": "message_stop"})
        return self.take_frames()

    def failure(self, error: TokenwayError) -> bytes:
        return event_frame(anthropic_error(error))

    def open(self, block: Block) -> None:
        if isinstance(block.start, CallStart) and block.start.name not in self._eager_tools:
            self._held_call = block
        self.emit(
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        )

    def extend(self, block: Block, text: str) -> None:
        if not self._held_call:
            self._piece(block, text)

    def _piece(self, block: Block, text: str) -> None:
        kind, field = _DELTAS[type(block.start)]
        self._delta(block, {"type": kind, field: text})

    def _delta(self, block: Block, delta: Json) -> None:
        self.emit({"type": "content_block_delta", "index": block.index, "delta": delta})

    def close(self, block: Block) -> Json:
        content = _content(block)
        if isinstance(block.start, Reasoning):
            # Clients drop thinking that has no signature. Nothing checks this one.
            content["signature"] = hashlib.sha256(block.text.encode()).hexdigest()
            self._delta(block, {"type": "signature_delta", "signature": content["signature"]})
        elif isinstance(block.start, CallStart):
            values = block.values()
            content["input"] = {"INVALID_JSON": block.text} if values is None else values
            if self._held_call or not block.text:
                self._piece(
                    block, dumps(content["input"]).decode() if values is None else block.text
                )
            self._held_call = None
        self.emit({"type": "content_block_stop", "index": block.index})
        return content


def _content(block: Block) -> Json:
    match block.start:
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case Content():
            return {"type": "text", "text": block.text}
        case CallStart(_, id, name):
            return {"type": "tool_use", "id": id, "name": name, "input": {}}
