"""TLS: the server's certificate, its renewal, and a connection's limits under encryption."""

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

from tokenway.config.layers import flag_of
from tokenway.config.server_settings import TlsSettings
from tokenway.config.sources import stamps_of
from tokenway.core.errors import SetupError
from tokenway.http.connection import LimitedConnection

logger = logging.getLogger(__name__)

_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
_POLL_SECONDS = 0.5
_GOODBYE_SECONDS = 0.5
_PIECE_BYTES = 64 * 1024


def create_context(settings: TlsSettings) -> ssl.SSLContext:
    """OpenSSL's errors name no file, so each is tried alone before they are used together."""
    for name in _FILES:
        if path := getattr(settings, name):
            _check_readable(path, flag_of(name))
    certificate, authorities = cast(Path, settings.ssl_certfile), settings.ssl_ca_certs
    with _failing_as(f"--ssl-certfile: {certificate} holds no certificate in PEM format"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_key(context, certificate, settings.ssl_keyfile)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if authorities:
        with _failing_as(f"--ssl-ca-certs: {authorities} holds no certificate in PEM format"):
            context.load_verify_locations(authorities)
    if settings.ssl_ciphers:
        with _failing_as(f"--ssl-ciphers: {settings.ssl_ciphers} names no cipher of TLS 1.2"):
            context.set_ciphers(settings.ssl_ciphers)
    return context


def _check_readable(path: Path, flag: str) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise SetupError(f"{flag}: cannot read {path}: {error.strerror}.") from None


@contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise SetupError(f"{cause}.") from None


def _load_key(context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
    place = f"--ssl-keyfile: {key}" if key else f"There is no --ssl-keyfile, and {certificate}"

    def refuse_password() -> str:  # OpenSSL would wait for one on the terminal.
        raise SetupError(f"{place} has a key with a password. Remove it, as with `openssl pkey`.")

    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SetupError(f"{place} does not have the key of {certificate}.") from None
        if reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            raise SetupError(f"--ssl-certfile: {certificate} is too weak ({reason}).") from None
        raise SetupError(f"{place} holds no private key in PEM format.") from None


class RenewedContext(ssl.SSLContext):
    """The one that uvicorn keeps. Each connection gets the newest that has loaded as a whole.

    To load new files into a context in use would break it if they do not match, and would leave
    an authority trusted that has been taken out.
    """

    def __new__(cls, settings: TlsSettings) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, settings: TlsSettings) -> None:
        self._settings = settings
        self._stamps = stamps_of(getattr(settings, name) for name in _FILES)
        self._newest = create_context(settings)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._newest.wrap_bio(*arguments, **options)

    async def follow_files(self) -> None:
        seen = self._stamps
        while self._settings.enable_ssl_refresh:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, stamps_of(self._stamps)
            if before == seen != self._stamps:  # The same twice, so that they are whole.
                self._stamps = seen
                try:
                    self._newest = await asyncio.to_thread(create_context, self._settings)
                    logger.info("new connections use the new TLS files")
                except SetupError as error:
                    logger.error("the old TLS files stay in force: %s", error.message)


class _PacedTransport(asyncio.Transport):
    """Hands a reply to TLS in pieces, as the client takes them.

    TLS would pass all of it on to the socket's buffer, where the limits on unread replies cannot
    see it, and would cut it off 30 seconds after `close`.
    """

    def __init__(self, encrypted: asyncio.Transport) -> None:
        self._encrypted = encrypted
        encrypted.set_write_buffer_limits(_PIECE_BYTES)
        self._waiting: deque[memoryview] = deque()
        self._waiting_bytes = 0
        self._is_closing = False
        self.is_paused = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self.is_closing():
            self._waiting.append(memoryview(data))
            self._waiting_bytes += len(data)
            self.go_on()

    def go_on(self) -> None:
        while self._waiting and not (self.is_paused or self._encrypted.is_closing()):
            piece = self._waiting.popleft()
            if len(piece) > _PIECE_BYTES:
                self._waiting.appendleft(piece[_PIECE_BYTES:])
                piece = piece[:_PIECE_BYTES]
            self._waiting_bytes -= len(piece)
            self._encrypted.write(piece)
        if self._is_closing and not self._waiting:
            self._encrypted.close()

    def get_write_buffer_size(self) -> int:
        """Never 0 while it closes, since the last pieces may then be unread, and unseen."""
        return self._waiting_bytes + self._encrypted.get_write_buffer_size() + self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self.go_on()

    def is_closing(self) -> bool:
        return self._is_closing or self._encrypted.is_closing()

    def abort(self) -> None:
        self._waiting.clear()
        self._encrypted.abort()

    def can_write_eof(self) -> bool:
        return False

    def pause_reading(self) -> None:
        self._encrypted.pause_reading()

    def resume_reading(self) -> None:
        self._encrypted.resume_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._encrypted.get_extra_info(name, default)


class TlsConnection(LimitedConnection):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._paced = _PacedTransport(transport)
        super().connection_made(self._paced)

    def connection_lost(self, exc: Exception | None) -> None:
        self._paced.abort()  # Lets go of what was unsent.
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():  # TLS waits for a goodbye, which an idle client never says.
            self.loop.call_later(_GOODBYE_SECONDS, self.transport.abort)

    def pause_writing(self) -> None:
        self._paced.is_paused = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self._paced.is_paused = False
        self._paced.go_on()
        if not self._paced.is_paused:
            super().resume_writing()
