"""What a grammar's text has to leave out, so that it cannot hold a marker."""

from collections.abc import Iterable

from tokenway.tokens.vocabulary import Vocabulary


def stand_ins(markers: Iterable[str], vocabulary: Vocabulary) -> list[str]:
    """A marker with a control string is ruled out by the first such string alone.

    Otherwise its token could go on the text and begin the marker at once, and the grammar
    libraries follow only one of these.
    """
    found = ((vocabulary.control_pattern.search(marker), marker) for marker in markers)
    return sorted({control[0] if control else marker for control, marker in found})
