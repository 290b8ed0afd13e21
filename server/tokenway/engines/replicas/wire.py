"""What the bodies and the replies of all dialects have in common."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from tokenway.core.conversation import Image
from tokenway.engines.base import WeightSpan
from tokenway.engines.replicas.dialect import ImpossibleIds

JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
UNWATCHED_TOKENS = 16
"""In each event but the first, for a reply that is not streamed."""
_PIECE = 1 << 18


def with_images(
    body: bytes, field: bytes, images: Sequence[Image], opening: bytes = b"", closing: bytes = b""
) -> Iterator[bytes]:
    """Adds a list to a JSON object, with each image's URL between `opening` and `closing`.

    It comes in pieces, so that the choices of a request do not each hold a copy of its images.
    """
    yield body.removesuffix(b"}") + b',"%b":[' % field
    for place, image in enumerate(images):
        yield b"," * bool(place) + opening + b'"'
        for start in range(0, len(image.url), _PIECE):  # A data: URL needs no escapes.
            yield image.url[start : start + _PIECE].encode()
        yield b'"' + closing
    yield b"]}"


def check_ids(ids: Iterable[Any], size: int) -> None:
    for id in ids:
        if type(id) is not int or not 0 <= id < size:
            raise ImpossibleIds


def weight_spans(reported: Any) -> list[WeightSpan] | None:
    """None for any other form than this, which is no reason to fail the request."""
    spans: list[WeightSpan] = []
    for span in reported if isinstance(reported, list) else ():
        match span:
            case {"version": str(version), "start": int(start), "end": int(end)}:
                spans.append(WeightSpan(version, start, end))
            case _:
                return None
    return spans or None
