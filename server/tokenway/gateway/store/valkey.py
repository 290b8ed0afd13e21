"""The store in Valkey, which any number of gateways share."""

import json
import secrets
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, NoPermissionError, ValkeyError

from tokenway.core.errors import SetupError, StoreFailed
from tokenway.gateway.store.base import (
    VERSION,
    Change,
    Counted,
    Reading,
    Store,
    Totals,
    UsageRows,
    check_version,
)

_SECONDS = 1
"""How long requests wait for a server that has stopped answering, before they go on without it."""


class ValkeyStore(Store):
    kind = "valkey"
    is_shared = True

    def __init__(self, url: str) -> None:
        try:
            self._client = Valkey.from_url(
                url, decode_responses=True, socket_timeout=_SECONDS, socket_connect_timeout=_SECONDS
            )
        except ValueError:  # Its message may quote the password.
            raise SetupError(
                "--store: write it as valkey://[USER:PASSWORD@]HOST:PORT/DB."
            ) from None
        source = files("tokenway.gateway.store").joinpath("valkey.lua").read_text()
        self._script = self._client.register_script(source)
        self._writer, self._number = secrets.token_hex(8), 0

    async def open(self) -> None:
        await self._call("count", [])

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, operation: str, argument: Any) -> Any:
        try:
            version, *result = await self._script(args=[VERSION, operation, json.dumps(argument)])
        except (AuthenticationError, NoPermissionError):
            raise SetupError("Valkey refuses the user or the password of --store.") from None
        except (ValkeyError, OSError) as error:
            raise StoreFailed(f"The store failed: {error or type(error).__name__}") from None
        check_version(version, "The store in Valkey")
        return result[0]

    async def count(self, changes: Sequence[Change]) -> list[Counted]:
        return [
            Counted(bool(is_added), [Reading(value, left / 1000) for value, left in readings])
            for is_added, readings in await self._call("count", changes)
        ]

    async def add_usage(self, rows: UsageRows) -> None:
        listed = [(json.dumps(pair), totals) for pair, totals in rows.items()]
        await self._call(
            "add_usage", {"writer": self._writer, "number": self._number, "rows": listed}
        )
        self._number += 1

    async def usage_before(self, second: int) -> UsageRows:
        rows: dict[tuple[str, str], Totals] = {}
        for pair, totals in await self._call("usage_before", second):
            key, model = json.loads(pair)
            rows[key, model] = max(Totals(*json.loads(totals)), rows.get((key, model), Totals()))
        return rows
