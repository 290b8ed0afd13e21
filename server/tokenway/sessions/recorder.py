"""Writes the choices of one request into its session."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import StoreFailed, StoreFull
from tokenway.core.sampling import Sampling
from tokenway.pipeline.samples import answer_digest, fingerprint, message_digest, next_key
from tokenway.pipeline.transcript import Recorder, Transcript
from tokenway.sessions.calls import Call, Head, Place
from tokenway.sessions.conversations import Conversations, Traces
from tokenway.sessions.requests import Growth
from tokenway.sessions.session import Session, Summary
from tokenway.sessions.storage import Addition, Name, Storage
from tokenway.sessions.writes import Writes
from tokenway.store.access import count_refusal
from tokenway.tokens.vocabulary import Vocabulary

_PREVIEW_CHARACTERS = 200
_OWN_SAMPLING = ("max_tokens", "min_tokens", "seed")
"""These can differ between the choices of a request. The rest can be large, and is kept once."""
_NOT_SHARED = (*_OWN_SAMPLING, "routed_experts_prompt_start")
_SHARED_SAMPLING = [field.name for field in fields(Sampling) if field.name not in _NOT_SHARED]


class Grouping(NamedTuple):
    """For a request that names no session."""

    conversations: Conversations
    traces: Traces
    parent_session: str | None


class Asked(NamedTuple):
    """What a session keeps of a request, beside its ids."""

    request_id: str | None
    route: str | None
    """None if it is only tokenised."""
    key_name: str
    model: str
    adapter: str | None
    vocabulary: Vocabulary
    conversation: Conversation
    sent: Json
    arrival: float
    notes: Json
    """Those of its log line, which come to hold its adjustments."""


class SessionRecorder(Recorder):
    """Making one only computes, so that may happen on any thread."""

    def __init__(
        self,
        storage: Storage,
        writes: Writes,
        name: Name,
        session: Session,
        grouping: Grouping | None,
        asked: Asked,
    ) -> None:
        self._storage = storage
        self._writes = writes
        self._name = name
        self._grouping = grouping
        self.session_id = name.id
        self._kept: set[int] = set()
        self._undelivered: dict[int, asyncio.Task[None]] = {}
        """The choices that are written as finished, each with its write."""
        self._counted_prompts: set[int] = set()
        self._token = secrets.token_hex(6)
        self.date = session.summary.date if session.summary else datetime.now()
        conversation, vocabulary = asked.conversation, asked.vocabulary
        self._notes, self._arrival, self._key_name = asked.notes, asked.arrival, asked.key_name
        self._facts: Json = {
            "request_id": asked.request_id,
            "route": asked.route,
            "model": asked.model,
            "adapter": asked.adapter,
            "tokenizer": fingerprint(vocabulary),
            "created_at": round(time.time() - (time.monotonic() - asked.arrival), 3),
            "images": len(conversation.images),
        }
        self._images = [*accumulate((i.url for i in conversation.images), next_key, initial="")]
        self._decode = vocabulary.decode_text
        self._preview = _first_question(conversation)
        self._last_answer = _last_answer(conversation)
        self._request, self.held_bytes = session.requests.cut(asked.sent)

    async def record(self, finished: Sequence[Transcript]) -> None:
        write = self._writes.start(self._write(self._take(finished), are_aborted=False))
        self._undelivered |= {transcript.index: write for transcript in finished}
        try:
            await asyncio.shield(write)
        except StoreFailed as error:
            count_refusal("session", self._key_name, error)
            raise

    def note_delivered(self, finished: Sequence[Transcript]) -> None:
        for transcript in finished:
            del self._undelivered[transcript.index]

    def record_aborted(self, transcripts: Sequence[Transcript]) -> None:
        async def write(aborted: Sequence[Transcript]) -> None:
            with suppress(StoreFailed):  # It has been logged, and there is no client to tell.
                await self._write(aborted, are_aborted=True)

        if aborted := self._take(transcripts):
            self._writes.start(write(aborted))
        if undelivered := self._undelivered:
            self._undelivered = {}
            self._writes.start(self._withdraw(undelivered))

    async def _withdraw(self, undelivered: dict[int, asyncio.Task[None]]) -> None:
        """Also after a write that failed, since a store that stalls may yet make it."""
        ends = await asyncio.gather(*undelivered.values(), return_exceptions=True)
        made = (
            i for i, end in zip(undelivered, ends, strict=True) if not isinstance(end, StoreFull)
        )
        if ids := {self._id_of(index) for index in made}:
            await self._writes.insist(
                partial(self._storage.withdraw, self._name, ids), self._name.id
            )

    def _id_of(self, index: int) -> str:
        return f"{self._token}-{index}"

    def _take(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Each is tried once, since a write that seems to fail may have been made."""
        new = [transcript for transcript in transcripts if transcript.index not in self._kept]
        self._kept.update(transcript.index for transcript in new)
        return new

    async def _write(self, transcripts: Sequence[Transcript], *, are_aborted: bool) -> None:
        if self._grouping and not are_aborted:
            conversations, traces, _ = self._grouping
            await conversations.note(
                self._name, traces, [transcript.answer for transcript in transcripts]
            )
        new = {id(c.prompt): c for c in transcripts if id(c.prompt) not in self._counted_prompts}
        self._counted_prompts.update(new)
        input_tokens = sum(transcript.choice.prompt_tokens for transcript in new.values())
        transcripts = [
            sample for transcript in transcripts for sample in (*transcript.rejected, transcript)
        ]
        plan = partial(self._plan, transcripts, input_tokens, time.monotonic(), are_aborted)
        # A prompt is mostly compared, which is far quicker than any other work on its bytes.
        size = (
            sum(len(c.prompt.ids) // 8 + len(c.ids) + 256 for c in transcripts)
            + self.held_bytes // 8
        )
        await self._storage.append(self._name, plan, size, is_asked=not self._grouping)

    def _plan(
        self,
        transcripts: Sequence[Transcript],
        input_tokens: int,
        end: float,
        are_aborted: bool,
        session: Session,
    ) -> Addition:
        sampling = transcripts[0].choice.sampling
        shared = {"sampling": {name: getattr(sampling, name) for name in _SHARED_SAMPLING}}
        nodes, growth = session.requests.plan([*self._request, *session.requests.cut(shared)[0]])
        calls: list[Call] = []
        for number, transcript in enumerate(transcripts):
            prompt, is_aborted = transcript.prompt, are_aborted or transcript.invalid is not None
            if number and prompt is transcripts[number - 1].prompt:
                sibling = len(session.calls) + number - 1
                place = Place(sibling, len(prompt.ids), calls[-1].head.place.follows)
            else:
                model, tokenizer = self._facts["model"], self._facts["tokenizer"]
                place = session.place(prompt.ids, model, tokenizer, self._images)
            head = Head(
                id=secrets.token_hex(6) if is_aborted else self._id_of(transcript.index),
                previous=calls[-1].head.id if calls else session.last_call,
                facts=self._facts_of(transcript, end, is_aborted),
                place=place,
                prompt_length=len(prompt.ids),
                images=self._images[-1],
                answer="" if is_aborted else answer_digest(transcript.answer),
                starts_midway=bool(self._last_answer) and self._last_answer not in session.answers,
                link=prompt.origin.link if prompt.origin else None,
                sample=None if is_aborted else transcript.sample,
                forced=[
                    span
                    for span in transcript.choice.forced_spans
                    if span[1] <= len(transcript.ids)
                ],
                request=nodes[:-1],
                sampling=nodes[-1],
            )
            ids = prompt.ids[place.shared :] + transcript.ids
            calls.append(
                Call(head, ids, transcript.logprobs, bytes(transcript.alternatives), growth)
            )
            growth = Growth()
        data = [call.to_bytes() for call in calls]
        summary = session.summary or self._first_summary(transcripts[0], calls[0])
        return Addition(summary.with_calls(calls, sum(map(len, data)), input_tokens), calls, data)

    def _facts_of(self, transcript: Transcript, end: float, is_aborted: bool) -> Json:
        choice, first = transcript.choice, transcript.first_token_at
        finish = None if is_aborted else choice.finish
        return self._facts | {
            "choice": transcript.index,
            "input_tokens": choice.prompt_tokens,
            "output_tokens": len(transcript.ids),
            "cached_tokens": choice.cached_tokens,
            "replayed_tokens": transcript.prompt.replayed_tokens,
            "truncated_tokens": transcript.prompt.truncated_tokens,
            "finish_reason": finish.reason if finish else None,
            "malformed": list(finish.malformed) if finish else [],
            "logprobs_mode": choice.policy.logprobs_mode,
            "weight_versions": choice.policy.weight_versions(len(transcript.ids)),
            "aborted": is_aborted,
            "invalid": transcript.invalid,
            "adjusted": list(self._notes.get("adjusted", ())),
            "sampling": {name: getattr(choice.sampling, name) for name in _OWN_SAMPLING},
            "timings": {
                "first_token_seconds": first and round(first - self._arrival, 4),
                "total_seconds": round(end - self._arrival, 4),
            },
        }

    def _first_summary(self, transcript: Transcript, call: Call) -> Summary:
        preview = self._preview or self._decode(transcript.prompt.ids[:_PREVIEW_CHARACTERS])
        return Summary(
            id=self._name.id,
            key=self._name.holder,
            created_at=call.head.facts["created_at"],
            date=self.date,
            preview=preview[:_PREVIEW_CHARACTERS],
            starts_midway=call.head.starts_midway,
            parent_session=self._grouping.parent_session if self._grouping else None,
        )


def _first_question(conversation: Conversation) -> str:
    texts = (message.text().strip() for message in conversation.messages if message.role == "user")
    return next(filter(None, texts), "")[:_PREVIEW_CHARACTERS]


def _last_answer(conversation: Conversation) -> str:
    finished = conversation.messages[: -1 if conversation.continue_final_message else None]
    return next((message_digest(m) for m in reversed(finished) if m.role == "assistant"), "")
