"""A client's connection: the limits that no route can see, and a way for streams around ASGI."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenway.config.server_settings import ServerSettings
from tokenway.core import metrics
from tokenway.core.errors import HeadersTooLarge, InvalidRequest, RequestTimeout, TokenwayError
from tokenway.http.addresses import below_root
from tokenway.protocols.endpoints import error_body
from tokenway.protocols.long_json import dumps

CONNECTION = "tokenway.connection"
"""Its key in a request's scope."""
_LINGER_SECONDS = 1
"""Closing while the client still sends would reset the connection before it reads the error."""


class Outbox:
    """Writes the streams' chunks together, once the event loop has read what has arrived.

    A system call between any two tokens would push the interpreter out of the CPU's cache.
    """

    def __init__(self) -> None:
        self._chunks: list[tuple[asyncio.Transport, bytes]] = []

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        """More of a response that has started without a length. `flush` before any other write."""
        if not self._chunks:
            asyncio.get_running_loop().call_soon(self.flush)
        self._chunks.append((transport, data))

    def flush(self) -> None:
        chunks, self._chunks = self._chunks, []
        for transport, data in chunks:
            if data and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class SlowReaders:
    """The connections whose clients are behind, the longest stalled first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._unread: dict[asyncio.Transport, int] = {}
        self._total = 0

    def note(self, transport: asyncio.Transport) -> None:
        self.forget(transport)
        self._unread[transport] = size = transport.get_write_buffer_size()
        self._total += size
        while self._total > self._most_bytes and len(self._unread) > 1:
            oldest = next(iter(self._unread))
            self.forget(oldest)
            oldest.abort()

    def forget(self, transport: asyncio.Transport) -> None:
        self._total -= self._unread.pop(transport, 0)


class LimitedConnection(HttpToolsProtocol):
    def __init__(
        self, settings: ServerSettings, slow_readers: SlowReaders, outbox: Outbox, **uvicorn: Any
    ) -> None:
        super().__init__(**uvicorn)
        self.outbox = outbox
        self.on_pause: Callable[[], None] | None = None
        """Learns when the client has fallen behind."""
        self._settings = settings
        self._slow_readers = slow_readers
        self._head_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None
        self._unparsed = 0
        """Bytes since the last whole head or piece of body. The parser keeps them all."""
        self._has_partial_head = False
        self._is_refused = False
        self._on_lost: Callable[[], None] | None = None
        self.url = b""

    def watch(self, on_lost: Callable[[], None] | None) -> None:
        """Says what to call if the client leaves."""
        self._on_lost = on_lost
        if on_lost and self.transport.is_closing():
            on_lost()
        elif on_lost:
            self.flow.resume_reading()  # A large body may have paused it.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_head()
        self._stop_watching_reader()
        super().connection_lost(exc)
        if self._on_lost:
            self._on_lost()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > self._settings.max_header_bytes:
            self._refuse(self._too_large())
        elif not self._is_serving:
            self._await_head()

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._has_partial_head = True

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        if size > self._settings.max_header_bytes:
            self._refuse(self._too_large())
            raise ValueError("the head is too large")  # Nothing else stops the parser.
        self._unparsed, self._has_partial_head = 0, False
        self._stop_awaiting_head()
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidRequest("The request is not valid HTTP."))

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn would advise to install a library. The route tells the client what to use."""

    def _too_large(self) -> TokenwayError:
        return HeadersTooLarge(
            f"The headers are over this server's limit of {self._settings.max_header_bytes} bytes "
            "(--max-header-bytes)."
        )

    def _await_head(self) -> None:
        if self._head_timer is None and not self._is_refused:
            seconds = min(self._settings.header_timeout, self._settings.stall_timeout)
            self._head_timer = self.loop.call_later(seconds, self._on_head_timeout)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _on_head_timeout(self) -> None:
        if self._has_partial_head:
            self._refuse(RequestTimeout("The headers took too long to arrive (--header-timeout)."))
        else:
            self.timeout_keep_alive_handler()

    def _refuse(self, error: TokenwayError) -> None:
        if self._is_refused:
            return
        self._is_refused = True
        metrics.REQUESTS.labels("other", error.status, "", "").inc()
        if self._is_serving or self.transport.is_closing():  # There is no place for an error.
            self.transport.abort()
            return
        path = below_root(self.url.decode("latin-1"), self._settings.root_path)
        body = dumps(error_body(path, error))
        self.transport.write(
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode()
            + body
        )
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._stop_awaiting_head()
        self._head_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()
        if self.on_pause:
            self.on_pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._stop_watching_reader()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():  # Which waits until the client has taken everything.
            self._watch_reader()

    def timeout_keep_alive_handler(self) -> None:
        super().timeout_keep_alive_handler()
        self._watch_reader()

    def _watch_reader(self) -> None:
        if self._reader_timer is None and (unread := self.transport.get_write_buffer_size()):
            seconds = self._settings.stall_timeout
            self._reader_timer = self.loop.call_later(seconds, self._check_reader, unread)
            self._slow_readers.note(self.transport)

    def _check_reader(self, unread_before: int) -> None:
        self._stop_watching_reader()
        if self.transport.get_write_buffer_size() < unread_before:
            self._watch_reader()
        else:
            self.transport.abort()

    def _stop_watching_reader(self) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()
            self._reader_timer = None
            self._slow_readers.forget(self.transport)
