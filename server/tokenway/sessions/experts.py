"""The experts to which a session's tokens were routed: a row for each position but the last.

A row depends only on the ids up to its position. So a call keeps only the rows that no earlier
call has for the start that they share, and those from which its own tokens were sampled.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenway.core.conversation import Json
from tokenway.core.sampling import Span
from tokenway.pipeline.transcript import Transcript
from tokenway.sessions.calls import Call, Place, pack, unpack

_UNKNOWN = -1


class _Run(NamedTuple):
    """Positions whose rows one call has."""

    call: Call
    start: int
    end: int


def new_rows(
    output: Transcript, calls: Sequence[Call], place: Place, images: str
) -> tuple[Span | None, bytes]:
    """The positions whose rows the output's call is to keep, and those rows."""
    policy, prompt_length = output.choice.policy, len(output.prompt.ids)
    if (rows := policy.routed_experts()) is None:
        return None, b""
    # An engine counts an image's tokens, where the session has its placeholder. Then only the rows
    # from the prompt's last position on can be placed.
    surplus = output.choice.prompt_tokens - prompt_length
    first = policy.experts_start - surplus
    start = max(first, prompt_length - 1)
    if not surplus:
        keepers = _keepers(prompt_length - 1, _earlier(calls, place, images), calls)
        if len(unknown := np.flatnonzero(keepers[first:] == _UNKNOWN)):
            start = first + int(unknown[0])
    end = min(first + len(rows), prompt_length + len(output.ids) - 1)
    return ((start, end), pack(rows[start - first : end - first])) if start < end else (None, b"")


class RoutedExperts:
    """The known rows of one call's prompt and output, from the position `start` on."""

    def __init__(self, calls: Sequence[Call], index: int, start: int = 0) -> None:
        head, length = calls[index].head, calls[index].length
        sources = [(index, length), *_earlier(calls, head.place, head.images)]
        keepers = _keepers(length - 1, sources, calls)
        keepers[:start] = _UNKNOWN
        edges = np.flatnonzero(np.diff(keepers, prepend=_UNKNOWN, append=_UNKNOWN)).tolist()
        self._runs = [
            _Run(calls[keepers[first]], first, end)
            for first, end in pairwise(edges)
            if keepers[first] != _UNKNOWN
        ]

    def size(self) -> int:
        """About the bytes of `json`."""
        row = max(
            (len(call.experts) // len(call.expert_positions) for call, _, _ in self._runs),
            default=0,
        )
        return row * sum(end - start for _, start, end in self._runs) * 4 // 3

    def json(self) -> Json:
        """An unknown row is left out, so that nobody can take a filler for an expert."""
        pieces = []
        for call, start, end in self._runs:
            first = call.expert_positions.start
            pieces.append((start, end, unpack(call.experts)[start - first : end - first]))
        # A model's name can pass to a network with other layers.
        pieces = [piece for piece in pieces if piece[2].shape[1:] == pieces[-1][2].shape[1:]]
        spans: list[Span] = []
        for start, end, _ in pieces:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        rows = b64encode(pack(np.concatenate([rows for _, _, rows in pieces]))) if pieces else None
        return {"routed_experts": rows and rows.decode(), "routed_experts_spans": spans}


def _earlier(calls: Sequence[Call], place: Place, images: str) -> Iterator[tuple[int, int]]:
    """Calls whose rows hold for a prompt, each with the position before which they do.

    First come those that it goes on from, since their tokens were sampled through their own rows.
    """
    followed = place.follows
    while followed is not None:
        yield followed, calls[followed].length
        followed = calls[followed].head.place.follows
    end = place.shared
    while end and place.parent is not None:
        parent = calls[place.parent].head
        if place.parent != place.follows and parent.images not in ("", images):
            return  # The same ids may stand for another image.
        yield place.parent, end
        place, images, end = parent.place, parent.images, min(end, parent.place.shared)


def _keepers(
    length: int, sources: Iterable[tuple[int, int]], calls: Sequence[Call]
) -> NDArray[np.int32]:
    """For each position, the first of the sources that has its row."""
    keepers = np.full(length, _UNKNOWN, np.int32)
    for index, end in sources:
        if positions := calls[index].expert_positions:
            own = keepers[positions.start : min(positions.stop, end)]
            own[own == _UNKNOWN] = index
    return keepers
