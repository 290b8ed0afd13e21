"""Finds the markup of one item in a text that holds two."""

from tokenway.formats.pieces import Pieces


def repeats(pieces: Pieces, before: str, between: str, after: str) -> list[tuple[str, str, str]]:
    """The ways to cut `between` into a closing, a separator and an opening, the likeliest first.

    `before` precedes the first item, and `after` follows the second.
    """
    cuts = pieces.cuts(between)
    ends = [cut for cut in cuts if after.startswith(between[:cut])]
    starts = [cut for cut in cuts if before.endswith(between[cut:])]

    def badness(span: tuple[int, int]) -> tuple[int, int, int]:
        end, start = span
        inside_markup = (not cuts[end]) + (not cuts[start])
        # White space goes to the separator, and all else to the items if it can.
        return inside_markup, len(between[end:start].strip()), end - start

    spans = sorted(((end, start) for end in ends for start in starts if end <= start), key=badness)
    return [(between[:end], between[end:start], between[start:]) for end, start in spans[:4]]
