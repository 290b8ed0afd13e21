"""What token ids stand for, for a client that shows them one by one."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from tokenway.core.conversation import Json
from tokenway.protocols.long_json import as_array
from tokenway.tokens.vocabulary import Vocabulary

_NOT_TEXT = b"\xff"


def described(vocabulary: Vocabulary, ids: Sequence[int]) -> Json:
    data = {id: vocabulary.bytes_of(id) for id in sorted({*ids})}

    def piece(id: int) -> Json:
        fields: Json = {"id": id, "control": id in vocabulary.control_ids}
        try:
            return fields | {"text": data[id].decode()}
        except UnicodeDecodeError:
            return fields | {"bytes": list(data[id])}

    return {
        "pieces": as_array(list(data), piece),
        "typed_markers": _typed_markers(vocabulary, ids, data),
    }


def _typed_markers(
    vocabulary: Vocabulary, ids: Sequence[int], data: Mapping[int, bytes]
) -> Iterator[tuple[int, int]]:
    """Each run of ordinary tokens that spells a control token, as a start and an end."""
    plain = {id: _NOT_TEXT if id in vocabulary.control_ids else own for id, own in data.items()}
    joined = bytearray()
    for id in ids:
        joined += plain[id]
    ends = array("Q", accumulate(len(plain[id]) for id in ids))
    text, characters, offset = joined.decode(errors="surrogateescape"), 0, 0
    for found in vocabulary.control_pattern.finditer(text) if vocabulary.controls else ():
        start = offset + len(text[characters : found.start()].encode(errors="surrogateescape"))
        characters, offset = found.end(), start + len(found[0].encode())
        yield bisect_right(ends, start), bisect_left(ends, offset) + 1
