"""How requests reach the store's records, and what they are told when it fails."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenway.core import metrics
from tokenway.core.errors import SetupError, StoreFailed, StoreFull, StoreReadOnly
from tokenway.store.base import Records
from tokenway.store.holders import Holders
from tokenway.store.ledger import Ledger

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 16
"""A small request can make the store send as much as the largest body."""


class StoreAccess:
    def __init__(self, ledger: Ledger, subject: str) -> None:
        """`subject` names one of the things that are kept."""
        self._ledger = ledger
        self._subject = subject
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)

    @property
    def holders(self) -> Holders:
        """Only the store can tell whose a record is."""
        self._check_is_readable()
        return self._ledger.holders

    @asynccontextmanager
    async def records(self) -> AsyncIterator[Records]:
        """Nobody waits for a store that is known to be down. The ledger sees when it is back."""
        async with self._places:
            self._check_is_readable()
            try:
                yield self._ledger.records
            except (StoreFailed, SetupError) as error:  # Its message has the store's address.
                logger.error("a %s could not be written or read. %s", self._subject, error.message)
                raise self._for_clients(error) from None

    def _check_is_readable(self) -> None:
        if not self._ledger.is_store_readable:
            raise self._for_clients(None)

    def _for_clients(self, error: Exception | None) -> StoreFailed:
        if isinstance(error, StoreFull):
            return StoreFull(
                f"The store's disk or memory is full, so no {self._subject} can be added."
            )
        if isinstance(error, StoreReadOnly):
            return StoreReadOnly(f"The store is read-only, so no {self._subject} can be written.")
        return StoreFailed(
            f"The store cannot be reached, so no {self._subject} can be read or written."
        )


def share_is_full(subject: str, flag: str) -> StoreFull:
    return StoreFull(
        f"This key's share of the store has no room for the {subject}. Nothing that it holds was "
        f"removed. Delete some {subject}s, or have {flag} raised."
    )


def count_refusal(kind: str, key_name: str, error: StoreFailed) -> None:
    if isinstance(error, StoreFull):
        metrics.STORE_REFUSALS.labels(kind, key_name).inc()
        logger.warning("a %s of the key %s was not kept. %s", kind, key_name, error.message)
