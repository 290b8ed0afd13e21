"""`data:` URLs, read as the WHATWG's Fetch standard reads them."""

import base64
import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

_SCHEME = re.compile(r"[\x00-\x20]*data:", re.IGNORECASE)
_CHARSET = re.compile(r'; *charset="?([\w-]{1,40})', re.IGNORECASE)
_WHITESPACE = b" \t\n\f\r"
_CONTROLS_AND_SPACE = "".join(map(chr, range(0x21)))


class DataUrl(NamedTuple):
    media_type: str
    """In lower case, and empty if the URL names none."""
    charset: str | None
    data: bytes


def is_data_url(url: str) -> bool:
    return bool(_SCHEME.match(url))


def as_data_url(source: str, media_type: str | None = None) -> str:
    """For a field that may hold a whole URL or bare base64."""
    return source if is_data_url(source) else f"data:{media_type or ''};base64,{source}"


def media_type_of(url: str) -> str:
    """It is empty for any other URL."""
    scheme = _SCHEME.match(url)
    header = url[scheme.end() : scheme.end() + 256] if scheme else ""
    return re.split("[;,]", header, maxsplit=1)[0].strip().lower()


def read_data_url(url: str) -> DataUrl | None:
    """None if it is not valid. Plain text keeps its line breaks and `#`, which a browser drops."""
    header, comma, payload = url.partition(",")
    if not (comma and is_data_url(header)):
        return None
    _, semicolon, last = header.rpartition(";")
    is_base64 = semicolon and last.strip().lower() == "base64"
    if (data := _from_base64(payload) if is_base64 else unquote_to_bytes(payload)) is None:
        return None
    charset = _CHARSET.search(header)
    return DataUrl(media_type_of(url), charset[1].lower() if charset else None, data)


def _from_base64(payload: str) -> bytes | None:
    """The standard's forgiving kind: it may hold whitespace, and lack its padding."""
    payload = payload.partition("#")[0].rstrip(_CONTROLS_AND_SPACE)
    letters = unquote_to_bytes(payload).translate(None, _WHITESPACE)
    if len(letters) % 4 == 0:
        letters = letters.removesuffix(b"=").removesuffix(b"=")
    if b"=" in letters:
        return None
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        return None
