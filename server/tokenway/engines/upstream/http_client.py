"""HTTP/1.1 to one address, over connections that stay open."""

import asyncio
import ssl
import time
from base64 import b64encode
from collections.abc import Iterator
from functools import cache

from yarl import URL

from tokenway.core.peer_timeout import peer_timeout
from tokenway.engines.upstream.http_socket import Body, OnData, OnEnd, Reply, Socket

_CONNECT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 2
"""vLLM closes idle connections after five."""

_tls_context = cache(ssl.create_default_context)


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

        A server may close an idle connection just as it is reused, and then a new one is tried.
        """
        method = "GET" if body is None else "POST"
        head = f"{method} {self._path}{route} HTTP/1.1\r\n{self._headers}{headers}".encode()
        can_repeat = not isinstance(body, Iterator)
        socket = (can_repeat and self._take_idle()) or await self._connect()
        while True:
            self._busy.add(socket)
            try:
                if await socket.send(head, body, on_end, on_data):
                    return socket
            except BaseException:
                self.release(socket)
                raise
            self.release(socket)
            try:
                socket = await self._connect()
            except NotConnected as error:  # The server may have died of this request.
                raise ConnectionResetError from error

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
        is_tls = self._url.scheme == "https"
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
        return socket

    def release(self, socket: Socket) -> None:
        """An unfinished reply is closed, which aborts its generation."""
        self._busy.discard(socket)
        socket.forget_request()
        if socket.is_reusable:
            self._idle[socket] = time.monotonic() + _KEEP_ALIVE_SECONDS
        else:
            socket.close()

    def close(self) -> None:
        """Requests under way fail. New ones can still be made."""
        for socket in (*self._busy, *self._idle):
            socket.close()
        self._idle.clear()
