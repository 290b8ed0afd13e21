"""Runs the store's Lua scripts on Valkey, and names the ways in which that fails."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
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
from tokenway.store.base import VERSION, check_version

Access = Literal["read", "change", "grow"]
"""A read-only Valkey runs only the first kind of operation, and a full one all but the last."""

_FLAGS: dict[Access, str] = {"read": " flags=no-writes", "change": " flags=allow-oom", "grow": ""}
_SECONDS = 1
"""How long requests wait for a server that has stopped answering, before they go on without it."""
_TLS_SCHEMES = ("valkeys", "rediss")


class _Script(NamedTuple):
    source: str
    digest: str


@cache
def _script(names: tuple[str, ...], access: Access) -> _Script:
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
        self, names: tuple[str, ...], access: Access, operation: str, call: Any, *data: bytes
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
