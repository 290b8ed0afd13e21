"""Reads a request's body, and takes it to a prompt off the event loop where that takes long."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from fastapi import Request

from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.prepare import Prepared
from tokenway.gateway.run import load_attachments
from tokenway.gateway.sessions.recording import continue_session
from tokenway.http.request_state import STATE, RequestState
from tokenway.http.threads import SMALL, run_by_size
from tokenway.protocols.decoding import decode_json

T = TypeVar("T")


async def read_body(request: Request, settings: ServerSettings) -> "ReceivedBody":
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
    return ReceivedBody(b"".join(chunks), settings, state)


class HeldBytes:
    """What a request has in memory. That which it reads from the store counts as its body does."""

    def __init__(self, state: RequestState, size: int = 0) -> None:
        self._state = state
        self.size = size

    async def compute(self, more: int, work: Callable[[], T]) -> T:
        self.size += more
        self._state.hold(self.size)
        return await run_by_size(self.size, work)


@contextmanager
def holding(state: RequestState) -> Iterator[HeldBytes]:
    """For a request that is not a POST, whose bytes nothing else lets go of."""
    try:
        yield HeldBytes(state)
    finally:
        state.hold(0)


class ReceivedBody(HeldBytes):
    def __init__(self, data: bytes, limits: Limits, state: RequestState) -> None:
        super().__init__(state, len(data))
        self._data = data
        self._limits = limits
        self.image_bytes = 0

    def json(self) -> Any:
        """Only once: the bytes are let go, since a request may then wait or run for long."""
        data, self._data = self._data, b""
        return decode_json(data, self._limits)

    async def process(
        self,
        gateway: Gateway,
        prepare: Callable[[Any], Prepared],
        finish: Callable[[Prepared], T],
        *,
        runs: bool = False,
    ) -> T:
        """Both steps take one turn on a thread if they can, so waiting bodies stay unparsed.

        `runs` says that the request goes on to generate.
        """
        caller = self._state.caller
        recorder = None
        if runs:
            recorder = await gateway.recording.named_by(caller, self.compute, runs=True)

        def is_heavy(request: Prepared) -> bool:
            return bool(request.images or request.documents) or (
                self.size <= SMALL and not request.task.is_light
            )

        def go_on(request: Prepared) -> list[T] | Prepared:
            if request.needs_recall:
                return request
            if recorder:
                continue_session(request, recorder)
            if gateway.needs_keeper(request) or is_heavy(request):
                return request
            return [finish(request)]

        begun = await run_by_size(self.size, lambda: go_on(prepare(self.json())))
        if isinstance(begun, Prepared) and begun.needs_recall:
            await gateway.recall(begun, self.compute)
            begun = await run_by_size(self.size, partial(go_on, begun))
        if isinstance(begun, list):
            return begun[0]
        least = SMALL + 1 if is_heavy(begun) else 0
        await load_attachments(begun)
        await gateway.give_keeper(begun, self.compute, runs=runs)
        self.image_bytes = sum(len(image.url) for image in begun.images)
        return await run_by_size(max(self.size, least), partial(finish, begun))
