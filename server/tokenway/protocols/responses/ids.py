"""What a client sends back unread: ids, and `encrypted_content`."""

import re
import secrets
from base64 import b64decode, b64encode
from typing import NamedTuple

_TOKEN = "[0-9a-f]{24}"
_RESPONSE = re.compile(f"resp_({_TOKEN})")
_ITEM = re.compile(f"[a-z]+_({_TOKEN})(i?)([0-9]{{1,9}})")
_PREFIX = "tokenway:"


class Place(NamedTuple):
    """An item's id says where in which response it is, so finding it takes no index."""

    token: str
    position: int
    is_input: bool = False

    def item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.token}{'i' * self.is_input}{self.position}"


def new_token() -> str:
    return secrets.token_hex(12)


def response_id(token: str) -> str:
    return f"resp_{token}"


def token_of(id: str) -> str | None:
    """None for what cannot be the id of one of our responses."""
    return found[1] if (found := _RESPONSE.fullmatch(id)) else None


def place_of(id: str) -> Place | None:
    found = _ITEM.fullmatch(id)
    return Place(found[1], int(found[3]), bool(found[2])) if found else None


def pack(text: str, prefix: str = _PREFIX) -> str:
    """It is merely encoded: the text is no secret from the client, and any gateway can read it."""
    return prefix + b64encode(text.encode()).decode()


def unpack(packed: str, prefix: str = _PREFIX) -> str | None:
    """None for one that is damaged, or another server's."""
    if not packed.startswith(prefix):
        return None
    try:
        return b64decode(packed.removeprefix(prefix), validate=True).decode()
    except ValueError:
        return None
