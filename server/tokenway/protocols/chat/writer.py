"""Events to chunks, or to one reply."""

from collections.abc import Callable, Iterable, Sequence

from tokenway.core.conversation import Json
from tokenway.core.events import CallArguments, CallStart, Content, Event, Reasoning, TextKind, fold
from tokenway.core.sampling import Logprob
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import Job
from tokenway.protocols.chat.calls import CallForms
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.long_json import LargeItems, as_array
from tokenway.protocols.openai_writer import SLOT, ChoicesWriter, finish_fields, token_label
from tokenway.protocols.writer import FEW_ALTERNATIVES, ReplyContext, TextWriter
from tokenway.tokens.vocabulary import Vocabulary


def logprob_entries(
    vocabulary: Vocabulary, logprobs: Sequence[Logprob], label: Callable[[int], str] | None = None
) -> Iterable[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        data = list(vocabulary.bytes_of(token_id))
        token = label(token_id) if label else token_label(vocabulary, token_id)
        return {"token": token, "logprob": logprob, "bytes": data}

    return as_array(
        logprobs,
        lambda own: {**entry(*own[:2]), "top_logprobs": [entry(*other) for other in own.top]},
    )


def _said(event: Reasoning | Content) -> Json:
    if isinstance(event, Content):
        return {"content": event.text}
    return {"reasoning_content": event.text, "reasoning": event.text}


def _choice(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


class ChatWriter(ChoicesWriter[ChatBody]):
    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def __init__(self, body: ChatBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.shows_tokens = body.wants_logprobs or body.return_token_ids
        self.has_large_deltas = (
            body.prompt_logprobs is not None or body.top_logprobs > FEW_ALTERNATIVES
        )
        check_limit(len(job.echo) * job.n, context.limits, "max_reply_bytes", "echo")
        self._calls = CallForms(body)
        self._fillers: dict[tuple[int, type], TextWriter] = {}

    def opening(self) -> bytes:
        # The OpenAI SDK needs the choices opened in order, and the role only once.
        start = {"role": "assistant"} | ({"content": self.job.echo} if self.job.echo else {})
        first, *others = (_choice(index, start) for index in range(self.job.n))
        return self.chunk(first, **self._prompt_ids()) + b"".join(map(self.chunk, others))

    def write(self, delta: Delta) -> bytes:
        if self.shows_tokens or not self._calls.is_usual:
            changes = [c for event in delta.events for c in self._changes(delta.index, event)]
            if delta.finish:
                changes += self._calls.release(delta.index)
            choices = [_choice(delta.index, change) for change in changes]
            if self.shows_tokens:
                choices = choices or [_choice(delta.index, {})]
                choices[-1] |= self._token_fields(delta)
            frames = b"".join(map(self.chunk, choices))
        else:
            frames = b""
            for event in delta.events:
                frames += self._frame(delta.index, event)
        if delta.prompt_logprobs and not delta.index:
            frames = self.long_chunk(_choice(0, {}), **self.prompt_scores(delta)) + frames
        if delta.finish:
            frames += self.chunk(_choice(delta.index, {}) | self._finish_fields(delta))
        return frames

    def _changes(self, index: int, event: Event) -> Iterable[Json]:
        if isinstance(event, Reasoning | Content):
            return [_said(event)]
        return self._calls.changes(index, event)

    def _frame(self, index: int, event: Event) -> bytes:
        if isinstance(event, CallStart):
            self._fillers.pop((index, CallArguments), None)
            (change,) = self._calls.changes(index, event)
            return self.chunk(_choice(index, change))
        if not isinstance(event, CallArguments):
            return self.text_writer(index, type(event))(event.text)
        if (fill := self._fillers.get(key := (index, CallArguments))) is None:
            change = self._calls.arguments(event.index, SLOT)
            fill = self._fillers[key] = self.slot_filler(_choice(index, change))
        return fill(event.text)

    def text_writer(self, index: int, kind: TextKind) -> TextWriter:
        if (fill := self._fillers.get(key := (index, kind))) is None:
            fill = self._fillers[key] = self.slot_filler(_choice(index, _said(kind(SLOT))))
        return fill

    def _finish_fields(self, delta: Delta) -> Json:
        fields = finish_fields(delta.finish) | self.weight_versions(delta)
        return fields | {"finish_reason": self._calls.finish_reason(fields["finish_reason"])}

    def size_of(self, delta: Delta) -> int:
        ids = self.job.prompts[0].ids if self.body.return_token_ids and not delta.index else ()
        return super().size_of(delta) + len(ids)

    def heartbeat(self) -> bytes:
        return self.chunk(_choice(0, {}))

    def reply(self, choices: list[Delta]) -> Json:
        return {
            **self.head,
            "object": "chat.completion",
            "choices": LargeItems(map(self._whole_choice, choices)),
            "usage": self.usage(),
            **self._prompt_ids(),
            **self.prompt_scores(choices[0]),
        }

    def _whole_choice(self, choice: Delta) -> Json:
        answer, echo = fold(choice.events), self.job.echo
        message: Json = {
            "role": "assistant",
            "content": echo + (answer.content or "") if echo else answer.content,
            "reasoning_content": answer.reasoning,
            "reasoning": answer.reasoning,
        }
        if answer.tool_calls:
            message |= self._calls.whole(answer.tool_calls)
        return {
            "index": choice.index,
            "message": message,
            "logprobs": None,
            **self._token_fields(choice),
            **self._finish_fields(choice),
        }

    def _token_fields(self, delta: Delta) -> Json:
        fields: Json = (
            {"token_ids": as_array(delta.token_ids)} if self.body.return_token_ids else {}
        )
        if self.body.wants_logprobs:
            entries = logprob_entries(self.vocabulary, delta.logprobs, self.label)
            fields["logprobs"] = {"content": entries}
        return fields

    def _prompt_ids(self) -> Json:
        wanted = self.body.return_token_ids
        return {"prompt_token_ids": as_array(self.job.choices[0].prompt_ids)} if wanted else {}
