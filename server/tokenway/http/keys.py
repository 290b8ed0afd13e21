"""API keys."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from tokenway.config.settings import Settings
from tokenway.core.errors import SetupError, Unauthorized
from tokenway.core.text_files import read_text

_COMMENT = re.compile(r"(?:^|\s)#.*")


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _read(path: Path) -> list[str]:
    try:
        # Where files were joined, the mark of the second one's encoding is left at its start.
        lines = read_text(path).replace("\ufeff", "\n").splitlines()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    return [key for line in lines if (key := _COMMENT.sub("", line).strip())]


class Keys:
    def __init__(self, settings: Settings) -> None:
        keys = [key.get_secret_value().strip() for key in settings.api_key]
        if path := settings.api_key_file:
            keys += (listed := _read(path))
            if not listed:  # Serving everyone is not what a missing secret should lead to.
                raise SetupError(f"{path} holds no API key.")
        if not all(keys):
            raise SetupError("An API key is blank.")
        self._digests = [_digest(key.encode()) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def owner(self, headers: Iterable[tuple[bytes, bytes]]) -> str:
        """A name for the caller's key. Digests are compared, so timing tells not even a length."""
        offered = []
        for name, value in headers:
            if name == b"x-api-key":
                offered.append(_digest(value.strip()))
            elif name == b"authorization" and value[:7].lower() == b"bearer ":
                offered.append(_digest(value[7:].strip()))
        if not self._digests:
            return offered[0] if offered else ""
        valid = [
            ours
            for theirs in offered
            for ours in self._digests
            if hmac.compare_digest(ours, theirs)
        ]
        if not valid:
            raise Unauthorized("Send a valid API key, as a Bearer token or in x-api-key.")
        return valid[0]
