"""Events to chunks, or to one reply."""

from collections.abc import Iterable, Iterator, Sequence

from tokenway.core.conversation import Json
from tokenway.core.events import (
    Call,
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    TextKind,
    fold,
)
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import Job
from tokenway.protocols.chat.request import ChatBody, CustomTool
from tokenway.protocols.choices_writer import SLOT, ChoicesWriter, finish_fields, logprob_entries
from tokenway.protocols.long_json import LargeItems, as_array
from tokenway.protocols.tools import custom_input
from tokenway.protocols.writer import FEW_ALTERNATIVES, ReplyContext, TextWriter


class ChatWriter(ChoicesWriter[ChatBody]):
    def __init__(self, body: ChatBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.head = self.openai_head("chatcmpl", "chat.completion.chunk")
        self.shows_tokens = body.wants_logprobs or body.return_token_ids
        self.may_write_much = (
            body.prompt_logprobs is not None or body.top_logprobs > FEW_ALTERNATIVES
        )
        check_limit(len(job.echo) * job.n, context.limits, "max_reply_bytes", "echo")
        self._calls = _CallForms(body)
        self._fillers: dict[tuple[int, type], TextWriter] = {}

    def opening(self) -> bytes:
        # The OpenAI SDK needs the choices opened in order, and the role only once.
        start = {"role": "assistant"} | ({"content": self.job.echo} if self.job.echo else {})
        first, *others = (_entry(index, start) for index in range(self.job.n))
        return self.chunk(first, **self._prompt_ids()) + b"".join(map(self.chunk, others))

    def write(self, delta: Delta) -> bytes:
        shows_tokens = self.shows_tokens or delta.sampling_masks or delta.routed_experts is not None
        if shows_tokens or not self._calls.is_usual:
            changes = [c for event in delta.events for c in self._changes(delta.index, event)]
            if delta.finish:
                changes += self._calls.release(delta.index)
            entries = [_entry(delta.index, change) for change in changes]
            if shows_tokens:
                entries = entries or [_entry(delta.index, {})]
                entries[-1] |= self._token_fields(delta)
            frames = b"".join(map(self.chunk, entries))
        else:
            frames = b""
            for event in delta.events:
                frames += self._frame(delta.index, event)
        if delta.prompt_logprobs and not delta.index:
            frames = self.long_chunk(_entry(0, {}), **self.prompt_scores(delta)) + frames
        if delta.finish:
            frames += self.chunk(_entry(delta.index, {}) | self._finish_fields(delta))
        return frames

    def _changes(self, index: int, event: Event) -> Iterable[Json]:
        if isinstance(event, Reasoning | Content):
            return [_said(event)]
        return self._calls.changes(index, event)

    def _frame(self, index: int, event: Event) -> bytes:
        if isinstance(event, CallStart):
            self._fillers.pop((index, CallArguments), None)
            (change,) = self._calls.changes(index, event)
            return self.chunk(_entry(index, change))
        if not isinstance(event, CallArguments):
            return self.text_writer(index, type(event))(event.text)
        if (fill := self._fillers.get(key := (index, CallArguments))) is None:
            change = self._calls.arguments(event.index, SLOT)
            fill = self._fillers[key] = self.slot_filler(_entry(index, change))
        return fill(event.text)

    def text_writer(self, index: int, kind: TextKind) -> TextWriter:
        if (fill := self._fillers.get(key := (index, kind))) is None:
            fill = self._fillers[key] = self.slot_filler(_entry(index, _said(kind(SLOT))))
        return fill

    def _finish_fields(self, delta: Delta) -> Json:
        fields = finish_fields(delta.finish) | self.weight_versions(delta)
        return fields | {"finish_reason": self._calls.finish_reason(fields["finish_reason"])}

    def size_of(self, delta: Delta) -> int:
        ids = self.job.prompts[0].ids if self.body.return_token_ids and not delta.index else ()
        return super().size_of(delta) + len(ids)

    def heartbeat(self) -> bytes:
        return self.chunk(_entry(0, {}))

    def reply(self, deltas: list[Delta]) -> Json:
        return {
            **self.head,
            "object": "chat.completion",
            "choices": LargeItems(map(self._whole_entry, deltas)),
            "usage": self.usage(),
            **self._prompt_ids(),
            **self.prompt_scores(deltas[0]),
        }

    def _whole_entry(self, delta: Delta) -> Json:
        answer, echo = fold(delta.events), self.job.echo
        message: Json = {
            "role": "assistant",
            "content": echo + (answer.content or "") if echo else answer.content,
            "reasoning_content": answer.reasoning,
            "reasoning": answer.reasoning,
        }
        if answer.tool_calls:
            message |= self._calls.whole(answer.tool_calls)
        return {
            "index": delta.index,
            "message": message,
            "logprobs": None,
            **self._token_fields(delta),
            **self._finish_fields(delta),
        }

    def _token_fields(self, delta: Delta) -> Json:
        fields = self.policy_fields(delta)
        if self.body.return_token_ids:
            fields["token_ids"] = as_array(delta.token_ids)
        if self.body.wants_logprobs:
            entries = logprob_entries(self.vocabulary, delta.logprobs, self.label)
            fields["logprobs"] = {"content": entries}
        return fields

    def _prompt_ids(self) -> Json:
        wanted = self.body.return_token_ids
        return {"prompt_token_ids": as_array(self.job.choices[0].prompt_ids)} if wanted else {}


def _said(event: Reasoning | Content) -> Json:
    if isinstance(event, Content):
        return {"content": event.text}
    return {"reasoning_content": event.text, "reasoning": event.text}


def _entry(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


class _CallForms:
    """A choice's calls in the form of the request's tools: functions, custom ones, `functions`."""

    def __init__(self, body: ChatBody) -> None:
        self._is_legacy = body.wants_function_call
        self._custom = {tool.custom.name for tool in body.tools if isinstance(tool, CustomTool)}
        self.is_usual = not (self._is_legacy or self._custom)
        self._held: dict[int, tuple[int, list[str]]] = {}
        """By choice, the custom call that is open. Its input is known once its JSON has ended."""

    def finish_reason(self, reason: str | None) -> str | None:
        return "function_call" if self._is_legacy and reason == "tool_calls" else reason

    def whole(self, calls: Sequence[Call]) -> Json:
        """The fields of a message."""
        if self._is_legacy:
            return {"function_call": {"name": calls[0].name, "arguments": calls[0].arguments}}
        return {"tool_calls": [self._call(call.id, call.name, call.arguments) for call in calls]}

    def _call(self, id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            custom = {"name": name, "input": custom_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def changes(self, choice_index: int, event: CallStart | CallArguments) -> Iterator[Json]:
        """The deltas of a stream."""
        if isinstance(event, CallArguments):
            if choice_index in self._held:
                self._held[choice_index][1].append(event.text)
            else:
                yield self.arguments(event.index, event.text)
        elif self._is_legacy:
            yield {"function_call": {"name": event.name, "arguments": ""}}
        else:
            yield from self.release(choice_index)
            if event.name in self._custom:
                self._held[choice_index] = event.index, []
            yield {"tool_calls": [{"index": event.index, **self._call(event.id, event.name, "")}]}

    def arguments(self, index: int, text: str) -> Json:
        if self._is_legacy:
            return {"function_call": {"arguments": text}}
        return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}

    def release(self, choice_index: int) -> Iterator[Json]:
        if choice_index in self._held:
            index, pieces = self._held.pop(choice_index)
            custom = {"input": custom_input("".join(pieces))}
            yield {"tool_calls": [{"index": index, "custom": custom}]}
