"""Records a request in a session.

`with_session` finds the session, whose ids the prompt is to extend, and gives the request a
recorder. `answer` hands that each choice as it ends. The recorder makes a `Call` of it, and
`StoredSessions.append` writes that.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

from tokenway.config.server_settings import RecordingSettings
from tokenway.core import logs
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import InvalidRequest, StoreFailed, StoreFull
from tokenway.core.sampling import Sampling
from tokenway.core.threads import compute
from tokenway.gateway.prepare import Prepared
from tokenway.pipeline.samples import answer_digest, fingerprint, message_digest, next_key
from tokenway.pipeline.task import PoolingTask, Task
from tokenway.pipeline.transcript import Recorder, Transcript
from tokenway.protocols.endpoints import ENDPOINTS
from tokenway.sessions.calls import Call, Growth, Head, Place, pack_masks
from tokenway.sessions.conversations import Traces
from tokenway.sessions.experts import new_rows
from tokenway.sessions.session import Name, Session, SessionClosed, Summary
from tokenway.sessions.stored import Addition, StoredSessions
from tokenway.store.access import count_refusal

_PREVIEW_CHARACTERS = 200
_OWN_SAMPLING = ("max_tokens", "min_tokens", "seed")
"""These can differ between the choices of a request. The rest can be large, and is kept once."""
_NOT_SHARED = (*_OWN_SAMPLING, "routed_experts_prompt_start")
_SHARED_SAMPLING = [field.name for field in fields(Sampling) if field.name not in _NOT_SHARED]


class SessionFull(InvalidRequest):
    code = "session_full"


def is_recorded(request: Prepared, settings: RecordingSettings) -> bool:
    is_asked = request.caller.session is not None or settings.record == "all"
    return is_asked and "generate" in request.protocol.purposes


async def with_session(request: Prepared, sessions: StoredSessions, *, generates: bool) -> Prepared:
    holder, settings = sessions.holders.id_of(request.caller.key), request.served.pipeline.settings
    if (id := request.caller.session) is None:
        found = await _find_conversation(request, sessions, holder)
        task = request.task  # No session was asked for, so the prompt stays the maker's.
        replays = settings.replay or not settings.strict
    else:
        found = await _open_named(request, sessions, Name(holder, id), generates=generates)
        task, replays = _extending(request, found.date), True
    recorder = Recorder()  # A request that is only rendered needs just the session's ids.
    if generates:
        request_id = logs.request_id.get()  # Another thread would not have it.
        recorder = await compute(partial(_SessionRecorder, request, request_id, sessions, found))
    recorder.session_id, recorder.memory = found.name.id, found.session if replays else None
    return replace(request, sent=None, task=task, recorder=recorder)


class _Found(NamedTuple):
    """The session of a request, which may be a new one."""

    name: Name
    session: Session
    date: datetime
    """The present for its templates."""
    traces: Traces | None = None
    """Those by which it was found, if the request named none."""
    parent_session: str | None = None


def _date_of(session: Session) -> datetime:
    return session.summary.date if session.summary else datetime.now()


async def _open_named(
    request: Prepared, sessions: StoredSessions, name: Name, *, generates: bool
) -> _Found:
    session = await sessions.load(name, renews=True)
    if generates and session.summary is None:
        try:
            await sessions.check_room(name)
        except StoreFull as error:
            count_refusal("session", request.caller.name, error)
            raise
    if generates and session.is_closed:
        raise SessionClosed("This session is closed, and takes no more calls. Use another id.")
    if session.size >= (limit := sessions.settings.max_session_bytes):
        raise SessionFull(
            f"This session has reached {limit} bytes (--max-session-bytes). Use another id."
        )
    return _Found(name, session, _date_of(session))


async def _find_conversation(request: Prepared, sessions: StoredSessions, holder: str) -> _Found:
    traces = await compute(lambda: Traces(request.conversation, request.sent))
    if name := await sessions.conversations.session_of(holder, traces):
        session = await sessions.load(name, renews=True)
        if session.size < sessions.settings.max_session_bytes and not session.is_closed:
            return _Found(name, session, _date_of(session), traces)
    parent = name or await sessions.conversations.origin_of(holder, traces)
    return _Found(_new_name(holder), Session(), datetime.now(), traces, parent and parent.id)


def _new_name(holder: str) -> Name:
    return Name(holder, f"conv_{secrets.token_hex(12)}")


def _extending(request: Prepared, date: datetime) -> Task | PoolingTask:
    """A task whose prompt extends the ids of the session's last call."""
    if request.conversation is None:
        return request.task
    task = cast(Task, request.task)
    append_only = task.append_only or "replay" not in request.body.model_fields_set
    return replace(task, source=replace(request.conversation, date=date), append_only=append_only)


class _SessionRecorder(Recorder):
    """Making one only computes, so that may happen on any thread. It lets go of the request."""

    def __init__(
        self, request: Prepared, request_id: str | None, sessions: StoredSessions, found: _Found
    ) -> None:
        self._sessions = sessions
        self._name, session, self._date, self._traces, self._parent_session = found
        self._tried: set[int] = set()
        self._undelivered: dict[int, asyncio.Task[None]] = {}
        """The choices that are written as finished, each with its write."""
        self._counted_prompts: set[int] = set()
        self._token = secrets.token_hex(6)
        self._key_name = request.caller.name
        self._arrival = request.channel.arrival
        self._log_notes = request.channel.notes
        """They come to hold its adjustments."""
        served, conversation = request.served, request.conversation or Conversation(())
        vocabulary = served.pipeline.model_format.vocabulary
        routes = (path for path, protocol in ENDPOINTS.items() if protocol is request.protocol)
        self._facts: Json = {
            "request_id": request_id,
            "route": next(routes, None),
            "model": served.name,
            "adapter": served.adapter,
            "tokenizer": fingerprint(vocabulary),
            "created_at": round(time.time() - (time.monotonic() - self._arrival), 3),
            "images": len(conversation.images),
        }
        self._images = [*accumulate((i.url for i in conversation.images), next_key, initial="")]
        self._decode = vocabulary.decode_text
        self._preview = _first_question(conversation)
        self._last_answer = _last_answer(conversation)
        self._request, self.held_bytes = session.requests.cut(request.sent)

    async def record(self, finished: Sequence[Transcript]) -> None:
        write = self._sessions.start_write(
            self._name, self._write(self._untried(finished), are_aborted=False)
        )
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
            with suppress(StoreFailed, SessionClosed):  # There is no client to tell.
                await self._write(aborted, are_aborted=True)

        if aborted := self._untried(transcripts):
            self._sessions.start_write(self._name, write(aborted))
        if undelivered := self._undelivered:
            self._undelivered = {}
            self._sessions.start_write(self._name, self._withdraw(undelivered))

    async def _withdraw(self, undelivered: dict[int, asyncio.Task[None]]) -> None:
        """Also after a write that failed, since a store that stalls may yet make it."""
        ends = await asyncio.gather(*undelivered.values(), return_exceptions=True)
        call_ids = {
            self._call_id(index)
            for index, end in zip(undelivered, ends, strict=True)
            if not isinstance(end, StoreFull | SessionClosed)
        }
        if call_ids:
            await self._sessions.withdraw(self._name, call_ids)

    def _call_id(self, index: int) -> str:
        return f"{self._token}-{index}"

    def _untried(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Each is tried once, since a write that seems to fail may have been made."""
        new = [each for each in transcripts if each.index not in self._tried]
        self._tried.update(each.index for each in new)
        return new

    async def _write(self, choices: Sequence[Transcript], *, are_aborted: bool) -> None:
        if self._traces and not are_aborted:
            answers = [each.answer for each in choices]
            await self._sessions.conversations.note(self._name, self._traces, answers)
        input_tokens = self._count_new_prompts(choices)
        outputs = [output for each in choices for output in (*each.rejected, each)]
        plan = partial(self._plan, outputs, input_tokens, time.monotonic(), are_aborted)
        size = sum(map(_work_bytes, outputs)) + self.held_bytes // 8
        name = self._name
        try:
            await self._sessions.append(name, plan, size, is_asked=not self._traces)
        except SessionClosed:
            if not self._traces:
                raise
            # This client did not choose the session, so its conversation goes on in a new one.
            if self._name == name:
                self._name, self._parent_session = _new_name(name.holder), name.id
            await self._sessions.append(self._name, plan, size, is_asked=False)

    def _count_new_prompts(self, choices: Sequence[Transcript]) -> int:
        """As in the usage, a prompt's tokens count once for all of its choices."""
        tokens = {id(each.prompt): each.choice.prompt_tokens for each in choices}
        new = tokens.keys() - self._counted_prompts
        self._counted_prompts |= new
        return sum(tokens[prompt] for prompt in new)

    def _plan(
        self,
        outputs: Sequence[Transcript],
        input_tokens: int,
        end: float,
        are_aborted: bool,
        session: Session,
    ) -> Addition:
        """Makes a call of each output, with only what the session does not have yet."""
        sampling = outputs[0].choice.sampling
        shared = {"sampling": {name: getattr(sampling, name) for name in _SHARED_SAMPLING}}
        nodes, growth = session.requests.plan([*self._request, *session.requests.cut(shared)[0]])
        calls: list[Call] = []
        for number, output in enumerate(outputs):
            prompt, is_aborted = output.prompt, are_aborted or output.invalid is not None
            if number and prompt is outputs[number - 1].prompt:
                sibling = len(session.calls) + number - 1
                place = Place(sibling, len(prompt.ids), calls[-1].head.place.follows)
            else:
                model, tokenizer = self._facts["model"], self._facts["tokenizer"]
                place = session.place(prompt.ids, model, tokenizer, self._images)
            masks, positions, experts = output.sampling_masks or (), None, b""
            if output.choice.policy.tells_experts:
                earlier = [*session.calls, *calls]
                positions, experts = new_rows(output, earlier, place, self._images[-1])
            head = Head(
                id=secrets.token_hex(6) if is_aborted else self._call_id(output.index),
                previous=calls[-1].head.id if calls else session.last_call,
                facts=self._facts_of(output, end, is_aborted),
                place=place,
                prompt_length=len(prompt.ids),
                images=self._images[-1],
                answer="" if is_aborted else answer_digest(output.answer),
                starts_midway=bool(self._last_answer) and self._last_answer not in session.answers,
                link=prompt.origin.link if prompt.origin else None,
                sample=None if is_aborted else output.sample,
                forced=[span for span in output.choice.forced_spans if span[1] <= len(output.ids)],
                request=nodes[:-1],
                sampling=nodes[-1],
                experts=positions,
                masked_ids=sum(map(len, masks)),
            )
            ids = prompt.ids[place.shared :] + output.ids
            logprobs, alternatives = output.logprobs, bytes(output.alternatives)
            calls.append(
                Call(head, ids, logprobs, alternatives, growth, experts, pack_masks(masks))
            )
            growth = Growth()
        data = [call.to_bytes() for call in calls]
        summary = session.summary
        if summary is None or not summary.call_count:
            summary = self._first_summary(summary, outputs[0], calls[0])
        return Addition(summary.with_calls(calls, sum(map(len, data)), input_tokens), calls, data)

    def _facts_of(self, output: Transcript, end: float, is_aborted: bool) -> Json:
        choice, first = output.choice, output.first_token_at
        finish = None if is_aborted else choice.finish
        return self._facts | {
            "choice": output.index,
            "input_tokens": choice.prompt_tokens,
            "output_tokens": len(output.ids),
            "cached_tokens": choice.cached_tokens,
            "replayed_tokens": output.prompt.replayed_tokens,
            "truncated_tokens": output.prompt.truncated_tokens,
            "finish_reason": finish.reason if finish else None,
            "malformed": list(finish.malformed) if finish else [],
            "logprobs_mode": choice.policy.logprobs_mode,
            "weight_versions": choice.policy.weight_versions(len(output.ids)),
            "aborted": is_aborted,
            "invalid": output.invalid,
            "adjusted": list(self._log_notes.get("adjusted", ())),
            "sampling": {name: getattr(choice.sampling, name) for name in _OWN_SAMPLING},
            "timings": {
                "first_token_seconds": first and round(first - self._arrival, 4),
                "total_seconds": round(end - self._arrival, 4),
            },
        }

    def _first_summary(self, empty: Summary | None, output: Transcript, call: Call) -> Summary:
        """`empty` is that of a session which was annotated before its first call."""
        preview = self._preview or self._decode(output.prompt.ids[:_PREVIEW_CHARACTERS])
        return Summary(
            id=self._name.id,
            key=self._name.holder,
            created_at=empty.created_at if empty else call.head.facts["created_at"],
            date=self._date,
            preview=preview[:_PREVIEW_CHARACTERS],
            starts_midway=call.head.starts_midway,
            parent_session=self._parent_session,
        )


def _work_bytes(output: Transcript) -> int:
    """A prompt is mostly compared and arrays are copied, which is far quicker than other work."""
    copied = output.choice.policy.expert_bytes + 4 * sum(map(len, output.sampling_masks or ()))
    return (len(output.prompt.ids) + copied) // 8 + len(output.ids) + 256


def _first_question(conversation: Conversation) -> str:
    texts = (message.text().strip() for message in conversation.messages if message.role == "user")
    return next(filter(None, texts), "")[:_PREVIEW_CHARACTERS]


def _last_answer(conversation: Conversation) -> str:
    finished = conversation.messages[: -1 if conversation.continue_final_message else None]
    return next((message_digest(m) for m in reversed(finished) if m.role == "assistant"), "")
