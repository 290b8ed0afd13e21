"""One recorded choice, and the bytes that the store keeps of it: only what is new in its session.

A request's JSON is cut into pieces, and a piece is kept once. Each field is a path of pieces in a
tree, so a history that has grown adds only its new end, and a request names one node for a field.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from tokenway.core.conversation import Json
from tokenway.core.sampling import Span
from tokenway.pipeline.samples import Link, Sample
from tokenway.protocols.long_json import dumps
from tokenway.tokens.encoder import Ids, to_ids

_LONGEST_PIECE = 2048
_ROOT = -1

_Fields = list[list[bytes]]
_Node = tuple[int, int]
"""The node before it, and its piece."""


class Growth(NamedTuple):
    pieces: Sequence[bytes] = ()
    nodes: Sequence[_Node] = ()


def _cut(name: str, value: object) -> list[bytes]:
    opening = dumps(name) + b":"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        texts = [opening + b"[", *[dumps(item) + b"," for item in value]]
    else:
        texts = [opening + dumps(value)]
    return [
        text[start : start + _LONGEST_PIECE]
        for text in texts
        for start in range(0, len(text), _LONGEST_PIECE)
    ]


def _closed(field: bytes) -> bytes:
    """A list is kept open, so that the next one can go on from it."""
    return field[:-1] + b"]" if field.endswith(b",") else field


class Requests:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._nodes: list[_Node] = []
        self._piece_numbers: dict[bytes, int] = {}
        self._node_numbers: dict[_Node, int] = {}

    def cut(self, request: Json) -> tuple[_Fields, int]:
        """Its pieces, and the bytes of the new ones. Known ones take no more memory."""
        fields, size = [_cut(*field) for field in request.items()], 0
        for pieces in fields:
            for place, piece in enumerate(pieces):
                if (number := self._piece_numbers.get(piece)) is None:
                    size += len(piece)
                else:
                    pieces[place] = self._pieces[number]
        return fields, size

    def plan(self, fields: _Fields) -> tuple[list[int], Growth]:
        """The last node of each field, once the growth is added."""
        new_pieces: dict[bytes, int] = {}
        new_nodes: dict[_Node, int] = {}
        ends = []
        for pieces in fields:
            last = _ROOT
            for piece in pieces:
                if (number := self._piece_numbers.get(piece)) is None:
                    number = new_pieces.setdefault(piece, len(self._pieces) + len(new_pieces))
                node = (last, number)
                if (last := self._node_numbers.get(node, _ROOT)) == _ROOT:
                    last = new_nodes.setdefault(node, len(self._nodes) + len(new_nodes))
            ends.append(last)
        return ends, Growth(list(new_pieces), list(new_nodes))

    def add(self, growth: Growth) -> None:
        for piece in growth.pieces:
            self._pieces.append(piece)
            self._piece_numbers[piece] = len(self._pieces) - 1
        for node in growth.nodes:
            self._nodes.append(node)
            self._node_numbers[node] = len(self._nodes) - 1

    def json(self, ends: Sequence[int]) -> bytes:
        fields = []
        for node in ends:
            pieces = []
            while node != _ROOT:
                node, number = self._nodes[node]
                pieces.append(self._pieces[number])
            fields.append(_closed(b"".join(reversed(pieces))))
        return b"{" + b",".join(fields) + b"}"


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
    experts: Span | None = None
    """The positions, in prompt and output, whose routed experts it keeps."""
    masked_ids: int = 0
    """The number of ids in its sampling masks."""


_INDEX = TypeAdapter(tuple[Head, list[_Node], list[int]])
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
    experts: bytes = b""
    masks: bytes = b""
    """The length of each output token's sampling mask, and then their ids. Both are packed."""

    @property
    def length(self) -> int:
        return self.head.place.shared + len(self.ids)

    @property
    def expert_positions(self) -> range:
        return range(*self.head.experts or (0, 0))

    def sampling_masks(self) -> Iterator[list[int]]:
        """One for each output token. An empty one is unknown."""
        count = self.length - self.head.prompt_length
        values = unpack(self.masks) if self.masks else np.zeros(count, np.uint8)
        for start, end in pairwise(accumulate(values[:count].tolist(), initial=count)):
            yield values[start:end].tolist()

    def to_bytes(self) -> bytes:
        pieces, nodes = self.growth
        sections = [self.ids.tobytes(), self.logprobs.tobytes(), self.alternatives, *pieces]
        sections += filter(None, [self.experts, self.masks])
        index = _INDEX.dump_json((self.head, list(nodes), list(map(len, sections))))
        return b"".join([index, b"\n", *sections])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        start = data.index(b"\n") + 1
        head, nodes, sizes = _INDEX.validate_json(data[:start])
        bounds = pairwise(accumulate(sizes, initial=start))
        ids, logprobs, alternatives, *pieces = (data[start:end] for start, end in bounds)
        masks = pieces.pop() if head.masked_ids else b""
        experts = pieces.pop() if head.experts else b""
        growth = Growth(pieces, nodes)
        return cls(head, to_ids(ids), array("d", logprobs), alternatives, growth, experts, masks)


def pack(values: NDArray[np.integer[Any]]) -> bytes:
    """As a NumPy file, in the smallest type that holds them."""
    smallest = np.result_type(*map(np.min_scalar_type, (values.min(), values.max())))
    np.save(file := BytesIO(), values.astype(smallest, copy=False))
    return file.getvalue()


def unpack(data: bytes) -> NDArray[np.integer[Any]]:
    values: NDArray[np.integer[Any]] = np.load(BytesIO(data))
    return values


def pack_masks(masks: Sequence[Ids]) -> bytes:
    """Nothing, if all are unknown."""
    if not any(masks):
        return b""
    return pack(np.frombuffer(b"".join([to_ids(map(len, masks)), *masks]), np.uint32))
