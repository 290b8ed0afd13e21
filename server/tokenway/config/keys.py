"""API keys, as the file and the flags give them. Only their digests are kept."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, StringConstraints, model_validator

from tokenway.config.server_settings import AccessSettings
from tokenway.config.text_files import read_text
from tokenway.config.values import Count, Listed, Name, Options, Secret
from tokenway.core.errors import SetupError

_COMMENT = re.compile(r"(?:^|\s)#.*")
_SOURCES = ("key", "key_env", "key_file", "key_sha256")


class Quota(NamedTuple):
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    tokens_per_day: int | None = None


_NO_QUOTA = Quota()


@dataclass(frozen=True, slots=True)
class Key:
    name: str
    digest: str
    is_named: bool = True
    is_admin: bool = False
    models: tuple[str, ...] | None = None
    """Names and patterns. None allows every model."""
    quota: Quota = _NO_QUOTA


def digest_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _keys_in(path: Path) -> list[str]:
    try:
        # Where files were joined, the mark of the second one's encoding is left at its start.
        lines = read_text(path).replace("\ufeff", "\n").splitlines()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    keys = [key for line in lines if (key := _COMMENT.sub("", line).strip())]
    if not keys:  # Serving everyone is not what a missing secret should lead to.
        raise SetupError(f"{path} holds no API key.")
    return keys


def _digest_of_text(key: str) -> str:
    if not key.strip():
        raise SetupError("An API key is blank.")
    return digest_of(key.strip().encode(errors="surrogateescape"))


def unnamed_keys(settings: AccessSettings) -> list[Key]:
    keys = [key.get_secret_value() for key in settings.api_key]
    if settings.api_key_file:
        keys += _keys_in(settings.api_key_file)
    digests = dict.fromkeys(map(_digest_of_text, keys))
    # Hashed again, so that the name is not part of what `key_sha256` takes.
    return [Key(f"key-{digest_of(d.encode())[:8]}", d, is_named=False) for d in digests]


class KeyEntry(Options):
    name: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\PC{1,128}$")]
    """What the log, the metrics and the usage call the key, in up to 128 characters."""
    key: Secret | None = None
    """The key itself."""
    key_env: Name | None = None
    """A variable that holds the key."""
    key_file: Path | None = None
    """A file that holds the key."""
    key_sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The key's hash, as `printf %s "$KEY" | sha256sum` prints it."""
    admin: bool = False
    """Whether it sees all keys in /v1/usage, /metrics and /sessions, and not only itself."""
    models: Listed[Name] | None = None
    """The models that it may use; all by default. A name with * or ? is a pattern."""
    requests_per_minute: Count | None = None
    """Its quota of requests; none by default."""
    tokens_per_minute: Count | None = None
    """Its quota of prompt and output tokens; none by default."""
    tokens_per_day: Count | None = None
    """The same, from midnight UTC."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(getattr(self, source) is not None for source in _SOURCES) != 1:
            raise ValueError(f"give exactly one of {', '.join(f'`{s}`' for s in _SOURCES)}")
        return self

    def read(self) -> Key:
        return Key(
            self.name,
            self._digest(),
            is_admin=self.admin,
            models=None if self.models is None else tuple(self.models),
            quota=Quota(self.requests_per_minute, self.tokens_per_minute, self.tokens_per_day),
        )

    def _digest(self) -> str:
        if self.key:
            return _digest_of_text(self.key.get_secret_value())
        if self.key_env:
            if not (value := os.environ.get(self.key_env, "").strip()):
                # Someone who mixes up the fields has put a key here.
                name = (
                    self.key_env if re.fullmatch(r"[A-Z_][A-Z\d_]*", self.key_env) else "it names"
                )
                raise SetupError(f"`key_env`: the variable {name} is not set.")
            return _digest_of_text(value)
        if self.key_file:
            first, *others = _keys_in(self.key_file)
            if others:
                raise SetupError(f"`key_file`: {self.key_file} holds more than one key.")
            return _digest_of_text(first)
        if (digest := str(self.key_sha256).lower()) == digest_of(b""):
            raise SetupError("`key_sha256` is the hash of an empty key.")
        return digest
