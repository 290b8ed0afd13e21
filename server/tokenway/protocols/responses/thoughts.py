"""`encrypted_content`, the only part of a streamed thought that some clients send back.

It is merely encoded: the same reply shows the text anyway.
"""

from base64 import b64decode, b64encode

_PREFIX = "tokenway:"


def pack(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack(packed: str) -> str | None:
    """None for one that is damaged, or another server's."""
    if not packed.startswith(_PREFIX):
        return None
    try:
        return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
