"""The store in Valkey, which any number of gateways share. The work is done there, in Lua."""

import hashlib
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from io import BytesIO
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from valkey.asyncio import Valkey
from valkey.client import NEVER_DECODE
from valkey.exceptions import (
    AuthenticationError,
    NoPermissionError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    ValkeyError,
)

from tokenway.core.errors import SetupError, StoreFailed, StoreFull, StoreReadOnly
from tokenway.core.peer_timeout import peer_timeout
from tokenway.store.base import (
    HOLD_SECONDS,
    NO_HOLDS,
    OVERHEAD,
    SWEPT_AT_ONCE,
    VERSION,
    Amendment,
    Change,
    Collection,
    Counted,
    DatedUsage,
    Holds,
    Listed,
    Query,
    Reading,
    Record,
    Records,
    Scan,
    Store,
    Totals,
    UsageRows,
    Written,
    check_version,
)

_Access = Literal["read", "change", "grow"]
"""A read-only Valkey runs only the first kind of operation, and a full one all but the last."""

_COUNTING, _OPENING = ("valkey",), ("valkey_records", "valkey_migration")
_KEYS_PER_STEP = 500
_FLAGS: dict[_Access, str] = {"read": " flags=no-writes", "change": " flags=allow-oom", "grow": ""}
_SECONDS = 1
"""How long requests wait for a server that has stopped answering, before they go on without it."""
_TLS_SCHEMES = ("valkeys", "rediss")


class _Script(NamedTuple):
    source: str
    digest: str


@cache
def _script(names: tuple[str, ...], access: _Access) -> _Script:
    def text(name: str) -> str:
        return files("tokenway.store").joinpath(f"{name}.lua").read_text()

    framed = text("valkey_frame").replace("-- SCRIPT", "".join(map(text, names)))
    source = f"#!lua{_FLAGS[access]}\n{framed}"
    return _Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _client_for(url: str) -> Valkey:
    """The client takes a password with a / or a # for an address, which would then be logged."""
    with suppress(ValueError, TypeError, ValkeyError):  # Their messages may quote the password.
        parts = urlsplit(url)
        is_split_right = "@" not in parts.query and not parts.fragment
        if parts.hostname and is_split_right and re.fullmatch(r"/?[0-9]*", parts.path):
            client: Valkey = Valkey.from_url(url, decode_responses=True)
            options = client.connection_pool.connection_kwargs
            if parts.scheme in _TLS_SCHEMES and options.get("ssl_cert_reqs") != "none":
                # Left to itself, the client takes a trusted certificate for any other name too.
                options.setdefault("ssl_check_hostname", True)
            # This does not connect, but checks the options.
            client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
            return client
    raise SetupError(
        "--store: write it as valkey://[USER:PASSWORD@]HOST:PORT/DB, with the password "
        "percent-encoded, and after a ? only options of the valkey client."
    )


class Scripts:
    def __init__(self, url: str) -> None:
        self._client = _client_for(url)
        self._execute: Callable[..., Awaitable[Any]] = self._client.execute_command
        # One timer for a call costs far less than the client's own, which starts a task to write.
        options = self._client.connection_pool.connection_kwargs
        self._seconds, options["socket_timeout"] = options.get("socket_timeout", _SECONDS), None

    async def close(self) -> None:
        await self._client.aclose()

    async def run(
        self, names: tuple[str, ...], access: _Access, operation: str, call: Any, *data: bytes
    ) -> Any:
        """`names` are those of the script's files. Texts in the result are bytes."""
        script, arguments = _script(names, access), (VERSION, operation, json.dumps(call), *data)
        try:
            async with peer_timeout(self._seconds):
                try:
                    version, *result = await self._evaluate(script, arguments)
                except ReadOnlyError:
                    # It has been demoted, and by now its address may lead to the new primary.
                    await self._client.connection_pool.disconnect(inuse_connections=False)
                    version, *result = await self._evaluate(script, arguments)
        except (AuthenticationError, NoPermissionError):
            raise SetupError("Valkey refuses the user or the password of --store.") from None
        except OutOfMemoryError:
            raise StoreFull("Valkey has reached its maxmemory.") from None
        except ReadOnlyError:
            raise StoreReadOnly("The store failed: Valkey is a read-only replica.") from None
        except (ValkeyError, OSError) as error:
            if "DB index is out of range" in str(error):
                raise SetupError("Valkey has no database of the number in --store.") from None
            # As when it cannot save to its disk.
            kind = StoreReadOnly if str(error).startswith("MISCONF") else StoreFailed
            raise kind(f"The store failed: {str(error) or type(error).__name__}") from None
        check_version(version.decode(), "The store in Valkey")
        return result[0]

    async def _evaluate(self, script: _Script, arguments: tuple[Any, ...]) -> Any:
        """Not as a registered script, whose reply the client would decode as text."""
        raw = {NEVER_DECODE: True}
        try:
            return await self._execute("EVALSHA", script.digest, 0, *arguments, **raw)
        except NoScriptError:
            return await self._execute("EVAL", script.source, 0, *arguments, **raw)


def _record(name: str, fields: list[bytes]) -> Record:
    values = {field.decode(): data for field, data in zip(fields[::2], fields[1::2], strict=True)}
    parent = values.pop("parent").decode()
    return Record(name, {f.removeprefix("part:"): v for f, v in values.items()}, parent)


class _ValkeyRecords(Records):
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    async def _run(self, access: _Access, operation: str, *data: bytes, **call: Any) -> Any:
        call |= {"overhead": OVERHEAD, "swept": SWEPT_AT_ONCE}
        return await self._scripts.run(("valkey_records",), access, operation, call, *data)

    async def amend(self, collection: Collection, owner: str, amendment: Amendment) -> Written:
        record, expected = amendment.record, amendment.expected
        outcome, displaced = await self._run(
            "change" if amendment.is_vital else "grow",
            "amend",
            *record.parts.values(),
            *expected.values(),
            collection=collection,
            owner=owner,
            name=record.name,
            parent=record.parent,
            parts=list(record.parts),
            expected=list(expected),
            max_bytes=amendment.max_bytes,
            is_spare=amendment.is_spare,
            closes=amendment.closes,
        )
        return Written(outcome.decode(), displaced)

    async def room(self, collection: Collection, owner: str) -> int:
        return int(await self._run("grow", "room", collection=collection, owner=owner))

    async def read(self, collection: Collection, owner: str, query: Query) -> list[Record]:
        async def read(access: _Access, query: Query) -> list[Record]:
            found = await self._run(access, "read", collection=collection, owner=owner, query=query)
            return [_record(name.decode(), fields) for name, fields in found]

        if query.renews:
            with suppress(StoreReadOnly):
                return await read("change", query)
        return await read("read", query._replace(renews=False))

    async def delete(self, collection: Collection, owner: str, name: str) -> bool:
        call = {"collection": collection, "owner": owner, "name": name}
        return bool(await self._run("change", "delete", **call))

    async def scan(self, collection: Collection, scan: Scan) -> list[Listed]:
        index, data = await self._run("read", "scan", collection=collection, scan=scan)
        listed, read = [], BytesIO(data).read
        for place, id, *lengths in json.loads(index):
            (owner, _, name), fields = id.partition(" "), list(map(read, lengths))
            listed.append(Listed(int(place), owner, _record(name, fields) if fields else None))
        return listed

    async def owners(self, collection: Collection, name: str) -> list[str]:
        owners = await self._run("read", "owners", collection=collection, name=name)
        return [owner.decode() for owner in owners]

    async def lift_ends(self, collection: Collection) -> bool:
        return bool(await self._run("change", "lift_ends", collection=collection))

    async def sweep(self) -> bool:
        return bool(await self._run("change", "sweep"))


class ValkeyStore(Store):
    kind = "valkey"
    is_shared = True
    is_on_disk = False

    def __init__(self, url: str) -> None:
        self._scripts = Scripts(url)
        self._last_count: dict[str, Any] = {"process": secrets.token_hex(8), "number": 0}
        self.records = _ValkeyRecords(self._scripts)

    async def open(self) -> None:
        has_more = True
        while has_more:
            step = self._scripts.run(_OPENING, "change", "open", {"keys": _KEYS_PER_STEP})
            version, has_more, memory = await step
            check_version(version.decode(), "The store in Valkey")
        if b"maxmemory_policy:allkeys-" in memory and b"\nmaxmemory:0\r" not in memory:
            raise SetupError(
                "When it is full, this Valkey evicts any key, and so would lose quotas and "
                "sessions. Set its maxmemory-policy to noeviction, or give --store another place."
            )

    async def close(self) -> None:
        await self._scripts.close()

    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None, holds: Holds = NO_HOLDS
    ) -> list[Counted]:
        self._last_count["number"] += 1
        call: dict[str, Any] = {"changes": changes, "holds": holds, "hold_seconds": HOLD_SECONDS}
        if usage:
            rows = [(json.dumps(pair), totals) for pair, totals in usage.rows.items()]
            call["usage"] = {"second": usage.second, "rows": rows}
        results = await self._scripts.run(_COUNTING, "change", "count", call | self._last_count)
        return [
            Counted(bool(is_added), [Reading(v, left / 1000, held) for v, left, held in readings])
            for is_added, readings in results
        ]

    async def outcome_of_failure(self) -> Sequence[bool] | None:
        added: bytes = await self._scripts.run(_COUNTING, "change", "outcome", self._last_count)
        return [digit == "1" for digit in added.decode()[1:]] if added else None

    async def usage_before(self, second: int) -> UsageRows:
        rows: dict[tuple[str, str], Totals] = {}
        found = await self._scripts.run(_COUNTING, "read", "usage_before", {"second": second})
        for pair, totals in found:
            key, model = json.loads(pair)
            rows[key, model] = max(Totals(*json.loads(totals)), rows.get((key, model), Totals()))
        return rows
