"""`encrypted_content`, the only part of a streamed thought that some clients send back.

It is merely encoded: the same reply shows the text anyway.
"""

from base64 import b64decode, b64encode

from tokenway.core.errors import InvalidRequest

_PREFIX = "tokenway:"


def pack(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack(packed: str | None) -> str:
    """Empty for another server's, which cannot be read."""
    if not packed or not packed.startswith(_PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest(
            "A reasoning item's `encrypted_content` is damaged.", "input"
        ) from None
