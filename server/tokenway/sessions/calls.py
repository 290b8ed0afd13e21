"""One recorded choice, and the bytes that the store keeps of it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from pydantic import TypeAdapter

from tokenway.core.conversation import Json
from tokenway.core.sampling import Span
from tokenway.pipeline.samples import Link, Sample
from tokenway.sessions.requests import Growth, Node
from tokenway.tokens.encoder import Ids, to_ids


class Place(NamedTuple):
    """Where a prompt stands among the earlier calls."""

    parent: int | None = None
    """The call whose ids have the longest start in common with it."""
    shared: int = 0
    follows: int | None = None
    """The longest call of which it has every id."""


@dataclass(frozen=True, slots=True)
class Head:
    id: str
    previous: str
    """The id of the call that was stored before it."""
    facts: Json
    """For the routes to show. A call of format 1 lacks some."""
    place: Place
    prompt_length: int
    images: str
    """A digest of those in its prompt, whose ids are the same for any image."""
    answer: str
    """A digest of what the client got, if it got all."""
    starts_midway: bool
    """Whether the last answer in its history is not one of the session's."""
    link: Link | None
    sample: Sample | None
    forced: Sequence[Span]
    request: Sequence[int]
    """Nodes of the session's requests, as is the next."""
    sampling: int


_INDEX = TypeAdapter(tuple[Head, list[Node], list[int]])
"""It is one line of JSON, and ends with the sizes of the binary sections that follow it."""


@dataclass(frozen=True, slots=True)
class Call:
    head: Head
    ids: Ids
    """Those of its prompt and output that follow the ones which it shares with its parent."""
    logprobs: "array[float]"
    alternatives: bytes
    growth: Growth
    """What it adds to the session's requests."""

    @property
    def length(self) -> int:
        return self.head.place.shared + len(self.ids)

    def to_bytes(self) -> bytes:
        pieces, nodes = self.growth
        sections = [self.ids.tobytes(), self.logprobs.tobytes(), self.alternatives, *pieces]
        index = _INDEX.dump_json((self.head, list(nodes), list(map(len, sections))))
        return b"".join([index, b"\n", *sections])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        start = data.index(b"\n") + 1
        head, nodes, sizes = _INDEX.validate_json(data[:start])
        bounds = pairwise(accumulate(sizes, initial=start))
        ids, logprobs, alternatives, *pieces = (data[start:end] for start, end in bounds)
        return cls(head, to_ids(ids), array("d", logprobs), alternatives, Growth(pieces, nodes))
