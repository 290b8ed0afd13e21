"""Runs of positions in a sequence."""

from collections.abc import Iterable

Span = tuple[int, int]
"""Its start, and the position after its end."""


def spans_of(positions: Iterable[int]) -> list[Span]:
    """In the order given, with each run of consecutive positions as one span."""
    spans: list[Span] = []
    for position in positions:
        start = spans.pop()[0] if spans and spans[-1][1] == position else position
        spans.append((start, position + 1))
    return spans
