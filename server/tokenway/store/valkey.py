"""The store in Valkey, which any number of gateways share."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from tokenway.core.errors import SetupError
from tokenway.store.base import (
    HOLD_SECONDS,
    NO_HOLDS,
    Change,
    Counted,
    DatedUsage,
    Holds,
    Reading,
    Store,
    Totals,
    UsageRows,
    check_version,
)
from tokenway.store.valkey_records import ValkeyRecords
from tokenway.store.valkey_scripts import Scripts

_COUNTING, _OPENING = ("valkey",), ("valkey_records", "valkey_migration")
_KEYS_PER_STEP = 500


class ValkeyStore(Store):
    kind = "valkey"
    is_shared = True
    is_on_disk = False

    def __init__(self, url: str) -> None:
        self._scripts = Scripts(url)
        self._last_count: dict[str, Any] = {"process": secrets.token_hex(8), "number": 0}
        self.records = ValkeyRecords(self._scripts)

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
