"""Writes the choices of one request into its session."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from tokenway.core import logs
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import StoreFailed
from tokenway.core.sampling import Sampling
from tokenway.gateway.keeping import Compute, Keeper
from tokenway.gateway.prepare import Prepared
from tokenway.gateway.sessions.calls import Call, Head, Place
from tokenway.gateway.sessions.conversations import Conversations
from tokenway.gateway.sessions.requests import Growth
from tokenway.gateway.sessions.session import Session, Summary
from tokenway.gateway.sessions.storage import Addition, Name, Storage
from tokenway.pipeline.samples import answer_digest, message_digest, next_key
from tokenway.pipeline.transcript import Transcript
from tokenway.protocols.endpoints import ENDPOINTS

_PREVIEW_CHARACTERS = 200
_OWN_SAMPLING = ("max_tokens", "min_tokens", "seed")
"""These can differ between the choices of a request. The rest can be large, and is kept once."""
_SHARED_SAMPLING = [field.name for field in fields(Sampling) if field.name not in _OWN_SAMPLING]


class Grouping(NamedTuple):
    """For a request that names no session."""

    conversations: Conversations
    history: str


class Recorder(Keeper):
    is_recording = True

    def __init__(
        self,
        storage: Storage,
        name: Name,
        session: Session,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        grouping: Grouping | None = None,
    ) -> None:
        """A task from `spawn` outlasts the request, so a client that leaves cuts no write short."""
        self._storage = storage
        self._name = name
        self._session = session
        self._spawn = spawn
        self._grouping = grouping
        self._request_id = logs.request_id.get()
        self._kept: set[int] = set()
        self.date = session.summary.date if session.summary else datetime.now()

    def start(self, request: Prepared, arrival: float, notes: Json) -> None:
        conversation = request.conversation or Conversation(())
        notes["session"] = self._name.id
        self._notes, self._arrival = notes, arrival
        self._facts: Json = {
            "request_id": self._request_id,
            "route": next(path for path, each in ENDPOINTS.items() if each is request.protocol),
            "model": request.served.name,
            "adapter": request.served.adapter,
            "created_at": round(time.time() - (time.monotonic() - arrival), 3),
            "images": len(conversation.images),
        }
        self._images = [*accumulate((i.url for i in conversation.images), next_key, initial="")]
        self._decode = request.served.pipeline.model.vocabulary.decode_text
        self._preview = _first_question(conversation)
        self._last_answer = _last_answer(conversation)
        self._request, self.held_bytes = self._session.requests.cut(request.sent)
        request.sent = None

    async def keep(self, finished: Sequence[Transcript], compute: Compute) -> None:
        await asyncio.shield(self._spawn(self._write(self._take(finished), compute, False)))

    def keep_aborted(self, choices: Sequence[Transcript], compute: Compute) -> None:
        async def write(aborted: Sequence[Transcript]) -> None:
            with suppress(StoreFailed):  # It has been logged, and there is no client to tell.
                await self._write(aborted, compute, True)

        if aborted := self._take(choices):
            self._spawn(write(aborted))

    def _take(self, choices: Sequence[Transcript]) -> list[Transcript]:
        """Each is tried once, since a write that seems to fail may have been made."""
        new = [choice for choice in choices if choice.index not in self._kept]
        self._kept.update(choice.index for choice in new)
        return new

    async def _write(
        self, choices: Sequence[Transcript], compute: Compute, is_aborted: bool
    ) -> None:
        if self._grouping and not is_aborted:
            conversations, history = self._grouping
            await conversations.note(self._name, history, [choice.answer for choice in choices])
        choices = [sample for choice in choices for sample in (*choice.rejected, choice)]
        plan = partial(self._plan, choices, time.monotonic(), is_aborted)
        # A prompt is mostly compared, which is far quicker than any other work on its bytes.
        size = (
            sum(len(c.prompt.ids) // 8 + len(c.ids) + 256 for c in choices) + self.held_bytes // 8
        )
        await self._storage.append(self._name, plan, size, compute)

    def _plan(
        self, choices: Sequence[Transcript], end: float, are_aborted: bool, session: Session
    ) -> Addition:
        sampling = choices[0].generation.sampling
        shared = {"sampling": {name: getattr(sampling, name) for name in _SHARED_SAMPLING}}
        nodes, growth = session.requests.plan([*self._request, *session.requests.cut(shared)[0]])
        calls: list[Call] = []
        for number, choice in enumerate(choices):
            prompt, is_aborted = choice.prompt, are_aborted or choice.invalid is not None
            if number and prompt is choices[number - 1].prompt:
                sibling = len(session.calls) + number - 1
                place = Place(sibling, len(prompt.ids), calls[-1].head.place.follows)
            else:
                place = session.place(prompt.ids, self._facts["model"], self._images)
            head = Head(
                id=secrets.token_hex(6),
                previous=calls[-1].head.id if calls else session.last_call,
                facts=self._facts_of(choice, end, is_aborted),
                place=place,
                prompt_length=len(prompt.ids),
                images=self._images[-1],
                answer="" if is_aborted else answer_digest(choice.answer),
                starts_midway=bool(self._last_answer) and self._last_answer not in session.answers,
                link=prompt.origin.link if prompt.origin else None,
                sample=None if is_aborted else choice.sample,
                forced=[
                    span for span in choice.generation.forced_spans if span[1] <= len(choice.ids)
                ],
                request=nodes[:-1],
                sampling=nodes[-1],
            )
            ids = prompt.ids[place.shared :] + choice.ids
            calls.append(Call(head, ids, choice.logprobs, bytes(choice.alternatives), growth))
            growth = Growth()
        data = [call.to_bytes() for call in calls]
        summary = session.summary or self._first_summary(choices[0], calls[0])
        return Addition(summary.with_calls(calls, sum(map(len, data))), calls, data)

    def _facts_of(self, choice: Transcript, end: float, is_aborted: bool) -> Json:
        generation, first = choice.generation, choice.first_token_at
        return self._facts | {
            "choice": choice.index,
            "input_tokens": generation.prompt_tokens,
            "output_tokens": len(choice.ids),
            "cached_tokens": generation.cached_tokens,
            "replayed_tokens": choice.prompt.replayed_tokens,
            "truncated_tokens": choice.prompt.truncated_tokens,
            "finish_reason": generation.finish.reason
            if generation.finish and not is_aborted
            else None,
            "aborted": is_aborted,
            "invalid": choice.invalid,
            "adjusted": list(self._notes.get("adjusted", ())),
            "sampling": {name: getattr(generation.sampling, name) for name in _OWN_SAMPLING},
            "timings": {
                "first_token_seconds": first and round(first - self._arrival, 4),
                "total_seconds": round(end - self._arrival, 4),
            },
        }

    def _first_summary(self, choice: Transcript, call: Call) -> Summary:
        preview = self._preview or self._decode(choice.prompt.ids[:_PREVIEW_CHARACTERS])
        return Summary(
            id=self._name.id,
            key=self._name.key,
            created_at=call.head.facts["created_at"],
            date=self.date,
            preview=preview[:_PREVIEW_CHARACTERS],
            starts_midway=call.head.starts_midway,
        )


def _first_question(conversation: Conversation) -> str:
    texts = (message.text().strip() for message in conversation.messages if message.role == "user")
    return next(filter(None, texts), "")[:_PREVIEW_CHARACTERS]


def _last_answer(conversation: Conversation) -> str:
    finished = conversation.messages[: -1 if conversation.continue_final_message else None]
    return next((message_digest(m) for m in reversed(finished) if m.role == "assistant"), "")
