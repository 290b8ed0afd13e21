"""A small HTTP client for one replica, which hands a stream's bytes on as they arrive.

They go from the socket's callback straight to their reader. A general client would wake a task for
each token, which costs more than all else that the gateway does with it.
"""

import asyncio
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple, cast

import orjson
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from yarl import URL

from tokenway.core.peer_timeout import peer_timeout

_TURN_BYTES = 8192
"""How much of a reply is parsed before other requests get a turn. A request has up to 128."""
_CONNECT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 2
"""vLLM closes idle connections after five, and its Rust frontend new ones too."""
_MOST_SENDS = 4

_tls_context = cache(ssl.create_default_context)

Body = bytes | Iterator[bytes] | None


class Reply(NamedTuple):
    status: int
    body: bytes
    """What has not gone to a stream's reader."""

    def json(self) -> Any:
        with suppress(ValueError):
            return orjson.loads(self.body)
        return None


OnEnd = Callable[[Reply | OSError], None]
OnData = Callable[[bytes], None] | None


class Socket(asyncio.Protocol):
    """A connection, with one request at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = HttpResponseParser(self)
        self._unparsed = bytearray()
        self._on_data: OnData = None
        self._on_end: OnEnd | None = None
        self._is_taken: asyncio.Future[bool] | None = None
        """Set while a connection that has idled has had no byte of its reply."""
        self.has_idled = False
        """Whether the server may have closed it already."""
        self._writable: asyncio.Future[None] | None = None
        self._status = 0
        self._has_length = self._is_complete = self._is_held = self._is_lost = False
        self._is_sent = self._stays_open = False

    async def send(self, head: bytes, body: Body, on_end: OnEnd, on_data: OnData) -> bool:
        """`on_data` gets the body as it arrives, if the status is 200. Neither may raise.

        False means that the server closed an idle connection without a word. Neither is called.
        """
        is_taken = self._is_taken = self._loop.create_future() if self.has_idled else None
        self._on_data, self._on_end = on_data, on_end
        self._is_sent = self._stays_open = self._is_held = False
        await self._write(head, body)
        return is_taken is None or await is_taken

    async def _write(self, head: bytes, body: Body) -> None:
        if self._is_lost:
            self._end_by_loss()
        elif body is None:
            self._transport.write(head + b"\r\n")
        elif isinstance(body, bytes):
            self._transport.writelines((head, b"content-length: %d\r\n\r\n" % len(body), body))
        else:
            self._transport.write(head + b"transfer-encoding: chunked\r\n\r\n")
            for piece in body:
                self._transport.writelines((b"%x\r\n" % len(piece), piece, b"\r\n"))
                if self._writable:
                    await self._writable
                if self._on_end is None or self._transport.is_closing():
                    return
            self._transport.write(b"0\r\n\r\n")
        self._is_sent = True

    @property
    def is_reusable(self) -> bool:
        is_clean = not (self._unparsed or self._transport.is_closing())
        is_sent = self._is_sent and not self._transport.get_write_buffer_size()
        return self._stays_open and is_clean and is_sent

    def hold(self, is_held: bool) -> None:
        """While it is held, the server has to wait."""
        was_held, self._is_held = self._is_held, is_held
        if was_held and not is_held and self._unparsed:
            self._loop.call_soon(self._parse_a_turn)

    def close(self) -> None:
        """A reply that is still awaited fails."""
        self._unparsed.clear()
        self._transport.abort()
        self._settle(is_taken=True)
        self._end(ConnectionAbortedError())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self.resume_writing()
        if not self._unparsed:
            self._end_by_loss()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._is_taken:
            self._settle(is_taken=True)
        if len(data) <= _TURN_BYTES and not (self._unparsed or self._is_held):
            self._parse(data)
            return
        self._unparsed += data
        self._transport.pause_reading()
        self._loop.call_soon(self._parse_a_turn)

    def _parse_a_turn(self) -> None:
        if self._is_held or not self._unparsed:
            return
        data = bytes(self._unparsed[:_TURN_BYTES])
        del self._unparsed[:_TURN_BYTES]
        self._parse(data)
        if self._unparsed:
            self._loop.call_soon(self._parse_a_turn)
        elif self._is_lost:
            self._end_by_loss()
        elif not self._transport.is_closing():
            self._transport.resume_reading()

    def _parse(self, data: bytes) -> None:
        try:
            if self._on_end is None:
                raise HttpParserError("nothing was asked")
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.close()
            return
        if self._pieces and self._on_data and self._status == 200:
            data = b"".join(self._pieces)
            self._pieces.clear()
            self._on_data(data)
        if self._is_complete:
            self._end(Reply(self._status, b"".join(self._pieces)))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._is_complete, self._stays_open = True, self._parser.should_keep_alive()

    def _settle(self, *, is_taken: bool) -> None:
        waiting, self._is_taken = self._is_taken, None
        if waiting and not waiting.done():
            waiting.set_result(is_taken)

    def _end_by_loss(self) -> None:
        """A body without a length ends with its connection."""
        if self._is_taken:
            self.forget_request()
            self._settle(is_taken=False)
        is_whole = self._status >= 200 and not self._has_length
        self._end(
            Reply(self._status, b"".join(self._pieces)) if is_whole else ConnectionResetError()
        )

    def _end(self, outcome: Reply | OSError) -> None:
        on_end, self._on_end, self._on_data = self._on_end, None, None
        self._pieces.clear()
        self._status, self._has_length, self._is_complete = 0, False, False
        if on_end:
            on_end(outcome)

    def forget_request(self) -> None:
        self._on_end = self._on_data = None


class NotConnected(OSError):
    """Nothing was sent."""


class HttpClient:
    def __init__(self, url: URL, address: str, key: str | None) -> None:
        """It connects to `address`, but a proxy or a certificate expects the URL's host."""
        self._url = url
        self._address = address
        self._path = url.raw_path.rstrip("/")
        headers = {"host": url.host_port_subcomponent, "content-type": "application/json"}
        if key:
            headers["authorization"] = f"Bearer {key.strip()}"
        elif url.user is not None:
            login = b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
            headers["authorization"] = f"Basic {login}"
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: dict[Socket, float] = {}
        """Each with the time until which it may be used, the latest last."""
        self._busy: set[Socket] = set()

    async def ask(self, route: str, body: Any = None, headers: str = "") -> tuple[int, Any]:
        """The status, and the JSON or None. With a body, it is a POST."""
        reply = await self.request(route, None if body is None else orjson.dumps(body), headers)
        return reply.status, reply.json()

    async def request(self, route: str, body: Body = None, headers: str = "") -> Reply:
        ended: asyncio.Future[Reply | OSError] = asyncio.get_running_loop().create_future()
        socket = await self.send(route, body, ended.set_result, headers=headers)
        try:
            outcome = await asyncio.shield(ended)
        finally:
            self.release(socket)
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    async def send(
        self, route: str, body: Body, on_end: OnEnd, on_data: OnData = None, headers: str = ""
    ) -> Socket:
        """With a body, it is a POST. `headers` are whole lines. `release` the socket afterwards.

        A server may close an idle connection just as it is used, and then a new one is tried.
        """
        method = "GET" if body is None else "POST"
        head = f"{method} {self._path}{route} HTTP/1.1\r\n{self._headers}{headers}".encode()
        can_repeat = not isinstance(body, Iterator)
        socket = (can_repeat and self._take_idle()) or await self._connect()
        if socket.has_idled and not can_repeat:
            socket.close()
            socket = await self._connect()
        for sends in count(1):
            socket.has_idled &= can_repeat and sends < _MOST_SENDS
            self._busy.add(socket)
            try:
                if await socket.send(head, body, on_end, on_data):
                    break
            except BaseException:
                self.release(socket)
                raise
            self.release(socket)
            try:
                socket = await self._connect()
            except NotConnected as error:  # The server may have died of this request.
                raise ConnectionResetError from error
        return socket

    def _take_idle(self) -> Socket | None:
        now, idle = time.monotonic(), self._idle
        while idle and idle[oldest := next(iter(idle))] < now:
            del idle[oldest]
            oldest.close()
        while idle:
            if (socket := idle.popitem()[0]).is_reusable:
                return socket
            socket.close()
        return None

    async def _connect(self) -> Socket:
        is_tls, began = self._url.scheme == "https", time.monotonic()
        try:
            async with peer_timeout(_CONNECT_SECONDS):
                _, socket = await asyncio.get_running_loop().create_connection(
                    Socket,
                    self._address,
                    self._url.port or 80,
                    ssl=_tls_context() if is_tls else None,
                    server_hostname=self._url.raw_host if is_tls else None,
                )
        except OSError as error:
            raise NotConnected from error
        # In a burst of requests, it can wait that long for its turn on the event loop.
        socket.has_idled = time.monotonic() - began > _KEEP_ALIVE_SECONDS
        return socket

    def release(self, socket: Socket) -> None:
        """An unfinished reply is closed, which aborts its generation."""
        self._busy.discard(socket)
        socket.forget_request()
        if socket.is_reusable:
            socket.has_idled = True
            self._idle[socket] = time.monotonic() + _KEEP_ALIVE_SECONDS
        else:
            socket.close()

    def close(self) -> None:
        """Requests under way fail. New ones can still be made."""
        for socket in (*self._busy, *self._idle):
            socket.close()
        self._idle.clear()
