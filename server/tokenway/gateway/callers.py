"""Who is asking."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from tokenway.config.keys import Key, digest_of
from tokenway.core.errors import Unauthorized

_ANONYMOUS = Key("anonymous", "", is_admin=True)


def matches(name: str, pattern: str) -> bool:
    """Only * and ? are special: names such as `opus[1m]` exist."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


@dataclass(frozen=True, slots=True)
class Caller:
    key: Key = _ANONYMOUS
    shares_prefix_cache: bool = True
    owner: str = "anonymous"
    """Whose records in the store it may use. On a server without keys, all callers are one."""
    session: str | None = None
    model: str | None = None
    """The session and the model that its base URL names."""

    @property
    def name(self) -> str:
        return self.key.name

    def may_use(self, names: Iterable[str]) -> bool:
        """`names` are all those of one model."""
        allowed = self.key.models
        return allowed is None or any(matches(name, p) for name in names for p in allowed)


class Callers:
    def __init__(self, keys: Sequence[Key] = (), *, share_prefix_cache: bool = False) -> None:
        self._by_digest = {key.digest: Caller(key, share_prefix_cache, key.digest) for key in keys}
        self.has_named_keys = any(key.is_named for key in keys)

    def __bool__(self) -> bool:
        return bool(self._by_digest)

    def identify(self, offered: Iterable[bytes]) -> Caller:
        """Digests are looked up, so timing tells nothing of a key, not even its length."""
        digests = list(map(digest_of, offered))
        if not self._by_digest:  # Replayed turns are still kept apart by what clients send.
            return Caller(replace(_ANONYMOUS, digest=next(iter(digests), "")))
        for digest in digests:
            if caller := self._by_digest.get(digest):
                return caller
        raise Unauthorized("Send a valid API key, as a Bearer token or in x-api-key.")
