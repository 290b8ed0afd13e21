"""A session's requests, each kept by what is new in it.

A request's JSON is cut into pieces, and a piece is kept once. Each field is a path of pieces in a
tree, so a history that has grown adds only its new end, and a request names one node for a field.
"""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from tokenway.core.conversation import Json
from tokenway.protocols.long_json import dumps

_LONGEST_PIECE = 2048
_ROOT = -1

Fields = list[list[bytes]]
Node = tuple[int, int]
"""The node before it, and its piece."""


class Growth(NamedTuple):
    pieces: Sequence[bytes] = ()
    nodes: Sequence[Node] = ()


def _json(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # Such as an integer beyond 64 bits.
        return dumps(value)


def _cut(name: str, value: object) -> list[bytes]:
    opening = _json(name) + b":"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        texts = [opening + b"[", *[_json(item) + b"," for item in value]]
    else:
        texts = [opening + _json(value)]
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
        self._nodes: list[Node] = []
        self._piece_numbers: dict[bytes, int] = {}
        self._node_numbers: dict[Node, int] = {}

    def cut(self, request: Json) -> tuple[Fields, int]:
        """Its pieces, and the bytes of the new ones. Known ones take no more memory."""
        fields, size = [_cut(*field) for field in request.items()], 0
        for pieces in fields:
            for place, piece in enumerate(pieces):
                if (number := self._piece_numbers.get(piece)) is None:
                    size += len(piece)
                else:
                    pieces[place] = self._pieces[number]
        return fields, size

    def plan(self, fields: Fields) -> tuple[list[int], Growth]:
        """The last node of each field, once the growth is added."""
        new_pieces: dict[bytes, int] = {}
        new_nodes: dict[Node, int] = {}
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
