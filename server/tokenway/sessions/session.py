"""A session in memory: its calls, as a tree of ids that only grows."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple
from urllib.parse import quote

import numpy as np

from tokenway.core.errors import InvalidRequest, NotFound
from tokenway.core.sampling import Span
from tokenway.pipeline.samples import Memory, Sample
from tokenway.sessions.calls import Call, Place, Requests
from tokenway.tokens.encoder import Ids, to_ids

_ID = re.compile(r"(?!\.\.?\Z)[\w.:@=+~,-]{1,128}", re.ASCII)
"""HTTP clients resolve a . or a .. in a path, so they could not ask for such a session."""


def check_id(id: str) -> None:
    if not _ID.fullmatch(id):
        raise InvalidRequest(
            "A session's id has 1 to 128 ASCII letters, digits and characters of _.:@=+~,- "
            "and is neither . nor ..",
            "id",
        )


class SessionClosed(InvalidRequest):
    """It is no 409, since the SDKs send a request again after that."""

    code = "session_closed"


class Name(NamedTuple):
    holder: str
    """The id of its key's holder, which outlasts a change of the secret."""
    id: str

    @property
    def owner(self) -> str:
        return quote(self.holder)


class Sampled(NamedTuple):
    """The last weights of a model that are known to have sampled something."""

    model: str
    version: str | None = None
    at: float = 0
    """When that call ended. Versions have any names, so this is what puts them in order."""

    @classmethod
    def of(cls, call: Call) -> "Sampled":
        facts = call.head.facts
        versions = (span["version"] for span in reversed(facts.get("weight_versions", ())))
        end = round(facts["created_at"] + facts["timings"]["total_seconds"], 3)
        return cls(facts["model"], next(filter(None, versions), None), end)


class Summary(NamedTuple):
    id: str
    key: str
    """The id of its key's holder."""
    created_at: float
    date: datetime
    """The present for its templates, in the time zone of the gateway that began it."""
    preview: str = ""
    starts_midway: bool = False
    updated_at: float = 0
    models: tuple[str, ...] = ()
    call_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    bytes: int = 0
    last_call: str = ""
    withdrawn: frozenset[str] = frozenset()
    """The ids of calls that were written as finished, and then did not reach their clients."""
    parent_session: str | None = None
    closed_at: float | None = None
    sampled: tuple[Sampled, ...] = ()
    """One for each model whose version a finished call has told."""

    def is_aborted(self, call: Call) -> bool:
        return bool(call.head.facts["aborted"]) or call.head.id in self.withdrawn

    def check_has_call(self, index: int) -> None:
        if not 0 <= index < self.call_count:
            has = f"the calls 0 to {self.call_count - 1}" if self.call_count else "no calls yet"
            raise NotFound(f"This session has {has}.", "index")

    def with_calls(self, calls: Sequence[Call], size: int, input_tokens: int) -> "Summary":
        facts = [call.head.facts for call in calls]
        sampled = [*self.sampled, *(Sampled.of(c) for c in calls if not c.head.facts["aborted"])]
        return self._replace(
            updated_at=round(time.time(), 3),
            models=tuple(dict.fromkeys([*self.models, *(each["model"] for each in facts)])),
            call_count=self.call_count + len(calls),
            input_tokens=self.input_tokens + input_tokens,
            output_tokens=self.output_tokens + sum(each["output_tokens"] for each in facts),
            bytes=self.bytes + size,
            last_call=calls[-1].head.id,
            sampled=tuple({each.model: each for each in sampled if each.version}.values()),
        )


def _common_length(prompt: Ids, start: int, ids: Ids) -> int:
    if start >= len(prompt) or not ids or prompt[start] != ids[0]:
        return 0
    rest = prompt[start : start + len(ids)]
    if rest == ids:
        return len(ids)
    differs = np.frombuffer(rest, np.uint32) != np.frombuffer(ids, np.uint32, len(rest))
    return int(differs.argmax()) if differs.any() else len(rest)


class Difference(NamedTuple):
    """How a call first differs from its parent, which it does not extend."""

    part: Literal["prompt", "images", "output", "length", "nothing"]
    position: int | None = None
    """The first at which both have an id, and not the same one."""


class Session(Memory):
    """Threads may read it while the event loop adds to it."""

    keeps_stop_tokens = True

    def __init__(self) -> None:
        self.summary: Summary | None = None
        self.calls: list[Call] = []
        self.requests = Requests()
        self.answers: set[str] = set()
        self._samples: dict[str, tuple[Sample, ...]] = {}
        self._sampled_by: dict[str, int] = {}

    @property
    def size(self) -> int:
        return self.summary.bytes if self.summary else 0

    @property
    def is_closed(self) -> bool:
        return self.summary is not None and self.summary.closed_at is not None

    @property
    def last_call(self) -> str:
        return self.calls[-1].head.id if self.calls else ""

    def add(self, call: Call) -> None:
        self.requests.add(call.growth)
        self.calls.append(call)
        self.answers.add(call.head.answer)
        if sample := call.head.sample:
            self._sampled_by[sample.name] = len(self.calls) - 1
            self._samples[sample.key] = (*self._samples.get(sample.key, ()), sample)

    def samples(self, key: str) -> Iterable[Sample]:
        return self._samples.get(key, ())

    def ids(self, sample: Sample) -> Ids:
        call = self.calls[self._sampled_by[sample.name]]
        return self.sequence(call)[: call.head.prompt_length + sample.length]

    def sequence(self, call: Call, first: int = 0) -> Ids:
        """Its prompt and its output, from that position on."""
        parent, end, _ = call.head.place
        pieces = [call.ids[first - end :] if first > end else call.ids]
        while end > first and parent is not None:
            call = self.calls[parent]
            parent, start, _ = call.head.place
            if start < end:
                pieces.append(call.ids[max(0, first - start) : end - start])
                end = start
        return to_ids(b"".join(reversed(pieces)))

    def difference(self, call: Call) -> Difference | None:
        """A call's place knows only its prompt, and a retry may well begin with the same output."""
        index, shared, follows = call.head.place
        if index is None or index == follows:
            return None
        parent, length = self.calls[index], call.head.prompt_length
        if shared < min(length, parent.length):
            return Difference("prompt", shared)
        is_same_prompt = shared == length == parent.head.prompt_length
        if is_same_prompt and call.head.images != parent.head.images:
            return Difference("images")
        if shared == parent.length and parent.logprobs:  # Only its images keep it from extending.
            return Difference("images")
        common = shared + _common_length(self.sequence(parent, shared), 0, call.ids)
        if common < min(call.length, parent.length):
            return Difference("output", common)
        return Difference("nothing" if call.length == parent.length else "length")

    def replayed_spans(self, call: Call) -> list[Span]:
        spans, link = [], call.head.link
        while link:
            spans.append(link.span)
            # The sample is missing if the session was removed while this call ran.
            earlier = self._sampled_by.get(link.name)
            link = None if earlier is None else self.calls[earlier].head.link
        return spans[::-1]

    def place(self, prompt: Ids, model: str, tokenizer: str, images: Collection[str]) -> Place:
        """`images` has a digest for each start of the prompt's images.

        Among calls that are as near, it takes the last that was delivered: a client that asks
        again goes on from the answer which it got last.
        """
        lengths: list[int] = []
        nearest = followed = (-1, False, False, -1)
        for index, call in enumerate(self.calls):
            parent, shared, _ = call.head.place
            length = 0 if parent is None else min(lengths[parent], shared)
            if length == shared:
                length += _common_length(prompt, shared, call.ids)
            lengths.append(length)
            facts = call.head.facts
            if (facts["model"], facts.get("tokenizer", tokenizer)) == (model, tokenizer):
                is_whole = length == call.length and bool(call.logprobs)
                is_followed = is_whole and call.head.images in images
                is_delivered = not (self.summary and self.summary.is_aborted(call))
                nearest = max(nearest, rank := (length, is_followed, is_delivered, index))
                followed = max(followed, rank) if is_followed else followed
        if nearest[-1] < 0:
            return Place()
        return Place(nearest[-1], nearest[0], followed[-1] if followed[1] else None)
