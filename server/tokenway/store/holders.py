"""Tells a key with a new secret from a new key with an old name, by a register in the store.

The first keeps its sessions, responses and counts. The second starts with none.
"""

import secrets
from collections.abc import Collection as Names
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from pydantic import TypeAdapter

from tokenway.config.keys import Key
from tokenway.store.base import END_OF_TIME, Amendment, Collection, Query, Record, Store

_REGISTER = Collection("keys", 2**30, None)
_OWNER, _NAME, _PART = "server", "register", "holders"


class _Holder(NamedTuple):
    id: str
    """What its sessions and counts are kept under: its name, or for a later one `NAME#2`."""
    name: str
    digest: str
    """Of its latest secret."""
    first_digest: str
    """What its responses are kept under."""
    is_removed: bool = False


_HOLDERS = TypeAdapter(list[_Holder])


def _with_keys(known: Sequence[_Holder], keys: Sequence[Key], served: Names[str]) -> list[_Holder]:
    """`served` has the ids that this process serves now, whatever another has made of them."""
    holders = {holder.id: holder._replace(is_removed=True) for holder in known}
    by_secret = {(holder.name, holder.digest): holder for holder in known}
    by_name = {holder.name: holder for holder in known if not holder.is_removed}
    by_name |= {holder.name: holder for holder in known if holder.id in served}
    first_digests = {holder.digest: holder.first_digest for holder in known}
    taken = set(first_digests.values())
    for key in keys:
        if holder := by_secret.get((key.name, key.digest)) or by_name.get(key.name):
            holders[holder.id] = holder._replace(digest=key.digest, is_removed=False)
            continue
        ids = (f"{key.name}#{number}" if number > 1 else key.name for number in count(1))
        id = next(id for id in ids if id not in holders)
        # A secret that is only renamed keeps its responses. One that was replaced has lost them.
        fresh = secrets.token_hex(32) if key.digest in taken else key.digest
        holders[id] = _Holder(id, key.name, key.digest, first_digests.get(key.digest, fresh))
    return list(holders.values())


class Holders:
    def __init__(self) -> None:
        self._keys: Sequence[Key] | None = None
        self.is_due = True
        """Whether the register has yet to be read, or to learn of the keys."""
        self._take([])

    def expect(self, keys: Sequence[Key]) -> None:
        """Without this, the register is only read."""
        self._keys, self.is_due = keys, True

    @property
    def share(self) -> float:
        """Of the room that the other keys leave. With half, some is always left for the next."""
        return 0.5 if len(self._keys or ()) > 1 else 1

    async def settle(self, store: Store) -> None:
        while self.is_due:
            keys, query = self._keys, Query([_NAME], [_PART], 0)
            found = await store.records.read(_REGISTER, _OWNER, query)
            stored = found[0].parts[_PART] if found else b""
            holders = _HOLDERS.validate_json(stored) if stored else []
            if keys is not None:
                if not stored:  # The store may be older than its register.
                    former = {name for name, _ in await store.usage_before(END_OF_TIME)}
                    former -= {key.name for key in keys}
                    holders = [_Holder(name, name, "", "", True) for name in sorted(former)]
                holders = _with_keys(holders, keys, self._served)
                if (changed := _HOLDERS.dump_json(holders)) != stored:
                    record = Record(_NAME, {_PART: changed})
                    amendment = Amendment(record, {_PART: stored}, is_vital=True)
                    if (await store.records.amend(_REGISTER, _OWNER, amendment)).outcome != "done":
                        continue
            self._take(holders)
            self.is_due = keys is not self._keys

    def _take(self, holders: Sequence[_Holder]) -> None:
        self._by_id = {holder.id: holder for holder in holders}
        self._by_secret = {(holder.name, holder.digest): holder for holder in holders}
        self._served = {holder.id for holder in holders if not holder.is_removed}
        self._by_name = {h.name: h for h in sorted(holders, key=lambda h: not h.is_removed)}

    def _of(self, key: Key) -> _Holder | None:
        return self._by_secret.get((key.name, key.digest)) or self._by_name.get(key.name)

    def id_of(self, key: Key) -> str:
        return holder.id if (holder := self._of(key)) else key.name

    def first_digest_of(self, key: Key) -> str:
        return holder.first_digest if (holder := self._of(key)) else key.digest

    def has_responses_under(self, digest: str) -> bool:
        """Whether a key that is served now does."""
        return any(self._by_id[id].first_digest == digest for id in self._served)

    def knows(self, id: str) -> bool:
        return id in self._by_id

    def label(self, id: str) -> str:
        """The name, with its number if another key has that name now."""
        holder = self._by_id.get(id)
        if holder is None or self._by_name[holder.name] is holder:
            return holder.name if holder else id
        return f"{id}#1" if id == holder.name else id

    def id_labelled(self, label: str) -> str:
        if holder := self._by_name.get(label):
            return holder.id
        return first if (first := label.removesuffix("#1")) in self._by_id else label
