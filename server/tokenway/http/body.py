"""Reads a request's body, and accounts for the memory that the request takes."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

from fastapi import Request

from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from tokenway.core.threads import SMALL, run_by_size
from tokenway.gateway.prepare import Channel
from tokenway.http.request_state import STATE, RequestState
from tokenway.protocols.decoding import decode_json

T = TypeVar("T")


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    limit, state = settings.max_body_bytes, request.scope[STATE]
    too_large = f"The body is over this server's limit of {limit} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(too_large)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise UnsupportedEncoding("The only content encodings are gzip and deflate.")
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    chunks, size, received = [], 0, 0
    try:
        async with asyncio.timeout(settings.stall_timeout):
            async for chunk in request.stream():
                received += len(chunk)
                if inflater:
                    chunk = await asyncio.to_thread(inflater.decompress, chunk, limit + 1 - size)
                chunks.append(chunk)
                size += len(chunk)
                if max(size, received) > limit:
                    raise TooLarge(too_large)
                state.hold(size)
    except zlib.error:
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    except TimeoutError:
        raise RequestTimeout("The body took too long to arrive (--stall-timeout).") from None
    return b"".join(chunks)


class HttpChannel(Channel):
    """What a request reads from the store counts towards its size, as its body does."""

    def __init__(self, state: RequestState, limits: Limits, data: bytes = b"") -> None:
        super().__init__(None)
        self.caller, self.arrival, self.notes = state.caller, state.arrival, state.notes
        self.size = len(data)
        self._state = state
        self._limits = limits
        self._data: bytes | None = data

    def peek(self) -> Any:
        """The JSON, which can then still be read."""
        if self._data is not None:
            data, self._data = self._data, None
            self._json = decode_json(data, self._limits)
        return self._json

    def read(self) -> Any:
        self.peek()
        return super().read()

    def turn(self) -> AbstractAsyncContextManager[object]:
        return self._state.turns.for_size(self.size)

    async def compute(self, more: int, work: Callable[[], T], /, *, is_slow: bool = False) -> T:
        self.size += more
        self._state.hold(self.size)
        return await run_by_size(max(self.size, SMALL + 1) if is_slow else self.size, work)


async def receive(request: Request, settings: ServerSettings) -> HttpChannel:
    return HttpChannel(request.scope[STATE], settings, await read_body(request, settings))


@contextmanager
def holding(state: RequestState, limits: Limits) -> Iterator[HttpChannel]:
    """For a request that is not a POST, whose bytes nothing else lets go of."""
    try:
        yield HttpChannel(state, limits)
    finally:
        state.hold(0)
