"""How requests reach the store's records, and what they are told when it fails."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenway.core.errors import SetupError, StoreFailed
from tokenway.gateway.ledger import Ledger
from tokenway.gateway.store.records import Records

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 16
"""A small request can make the store send as much as the largest body."""


class StoreAccess:
    def __init__(self, ledger: Ledger, subject: str) -> None:
        """`subject` names one of the things that are kept."""
        self._ledger = ledger
        self._subject = subject
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)

    @asynccontextmanager
    async def records(self) -> AsyncIterator[Records]:
        """Nobody waits for a store that is known to be down. The ledger sees when it is back."""
        failure = f"The store cannot be reached, so no {self._subject} can be read or written."
        async with self._places:
            if not self._ledger.is_store_up:
                raise StoreFailed(failure)
            try:
                yield self._ledger.records
            except (StoreFailed, SetupError) as error:  # Its message has the store's address.
                logger.error("a %s could not be written or read. %s", self._subject, error.message)
                raise StoreFailed(failure) from None
