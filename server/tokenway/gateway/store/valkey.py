"""The store in Valkey, which any number of gateways share."""

import json
import re
import secrets
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, NoPermissionError, ValkeyError

from tokenway.core.errors import SetupError, StoreFailed
from tokenway.core.peer_timeout import peer_timeout
from tokenway.gateway.store.base import (
    VERSION,
    Change,
    Counted,
    DatedUsage,
    Reading,
    Store,
    Totals,
    UsageRows,
    check_version,
)
from tokenway.gateway.store.valkey_records import ValkeyRecords

_SECONDS = 1
"""How long requests wait for a server that has stopped answering, before they go on without it."""
_TLS_SCHEMES = ("valkeys", "rediss")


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


class ValkeyStore(Store):
    kind = "valkey"
    is_shared = True

    def __init__(self, url: str) -> None:
        self._client = _client_for(url)
        # One timer for a call costs far less than the client's own, which starts a task to write.
        options = self._client.connection_pool.connection_kwargs
        self._seconds, options["socket_timeout"] = options.get("socket_timeout", _SECONDS), None
        source = files("tokenway.gateway.store").joinpath("valkey.lua").read_text()
        self._script = self._client.register_script(source)
        self._writer, self._number = secrets.token_hex(8), 0
        self.records = ValkeyRecords(self._client, self._result)

    async def open(self) -> None:
        await self.count([])

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, operation: str, argument: Any) -> Any:
        return await self._result(self._script(args=[VERSION, operation, json.dumps(argument)]))

    async def _result(self, call: Awaitable[Any]) -> Any:
        try:
            async with peer_timeout(self._seconds):
                version, *result = await call
        except (AuthenticationError, NoPermissionError):
            raise SetupError("Valkey refuses the user or the password of --store.") from None
        except (ValkeyError, OSError) as error:
            if "DB index is out of range" in str(error):
                raise SetupError("Valkey has no database of the number in --store.") from None
            raise StoreFailed(f"The store failed: {str(error) or type(error).__name__}") from None
        found = version.decode() if isinstance(version, bytes) else version
        check_version(found, "The store in Valkey")
        return result[0]

    async def count(
        self, changes: Sequence[Change], usage: DatedUsage | None = None
    ) -> list[Counted]:
        argument: dict[str, Any] = {"changes": changes}
        if usage:
            argument["usage"] = {
                "writer": self._writer,
                "number": self._number,
                "second": usage.second,
                "rows": [(json.dumps(pair), totals) for pair, totals in usage.rows.items()],
            }
        results = await self._call("count", argument)
        self._number += usage is not None
        return [
            Counted(bool(is_added), [Reading(value, left / 1000) for value, left in readings])
            for is_added, readings in results
        ]

    async def usage_before(self, second: int) -> UsageRows:
        rows: dict[tuple[str, str], Totals] = {}
        for pair, totals in await self._call("usage_before", second):
            key, model = json.loads(pair)
            rows[key, model] = max(Totals(*json.loads(totals)), rows.get((key, model), Totals()))
        return rows
