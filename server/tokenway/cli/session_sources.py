"""Where `tokenway export` reads sessions: from a running server, or straight from a store."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import aiohttp
from pydantic_core import from_json
from yarl import URL

from tokenway.config.export_options import ExportOptions
from tokenway.config.server_settings import ServerSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound, SetupError
from tokenway.gateway.callers import Caller
from tokenway.sessions.export import Source, page_of
from tokenway.sessions.stored import StoredSessions
from tokenway.sessions.visible import VisibleSessions
from tokenway.store.choose import create_store
from tokenway.store.ledger import Ledger

_DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)


def open_source(options: ExportOptions) -> AbstractAsyncContextManager[Source]:
    if options.store and not (options.url or options.uds):
        return _store(ServerSettings(store=options.store, store_password=options.store_password))
    key = options.api_key.get_secret_value() if options.api_key else None
    url = URL(str(options.url or _DEFAULT_URL).rstrip("/").removesuffix("/v1"))
    return _server(url, key, options)


def _connector(url: URL, options: ExportOptions) -> aiohttp.BaseConnector:
    if url.scheme != "https":
        return aiohttp.UnixConnector(str(options.uds)) if options.uds else aiohttp.TCPConnector()
    if options.uds:
        raise SetupError("--uds takes no https --url. Read the server's store with --store.")
    flags = "--ssl-ca-certs"
    try:
        context = ssl.create_default_context(cafile=options.ssl_ca_certs)
        flags = "--ssl-certfile and --ssl-keyfile"
        if options.ssl_certfile:
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
    except OSError as error:
        raise SetupError(f"Cannot use {flags}: {error.strerror}.") from None
    return aiohttp.TCPConnector(ssl=context)


@asynccontextmanager
async def _server(url: URL, key: str | None, options: ExportOptions) -> AsyncIterator[Source]:
    shown = options.uds or url.with_user(None)
    headers = {"x-api-key": key} if key else {}

    async def page(id: str | None, query: Json) -> Json:
        target = url.joinpath("sessions", *([id, "trajectories"] if id else []))
        try:
            async with http.get(target, params=query, allow_redirects=False) as response:
                reply = from_json(await response.read())
                if response.status == 200 and isinstance(reply["data"], list):
                    return dict(reply)
                message, param = reply["error"]["message"], reply["error"]["param"]
        except aiohttp.ClientConnectorCertificateError as error:
            raise SetupError(
                f"The certificate of {shown} is not trusted ({error.certificate_error}). "
                "Give its authority as --ssl-ca-certs."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(
                f"Cannot read from {shown} ({type(error).__name__}). "
                "Give a running server as --url, or its store as --store."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{shown} does not answer as a tokenway server does.") from None
        raise (NotFound if param == "id" else SetupError)(message)

    http = aiohttp.ClientSession(
        connector=_connector(url, options), headers=headers, timeout=_TIMEOUT
    )
    async with http:
        yield page


@asynccontextmanager
async def _store(settings: ServerSettings) -> AsyncIterator[Source]:
    address = settings.store.get_secret_value() if settings.store else ""
    ledger = Ledger(create_store(address, must_exist=True))
    sessions = VisibleSessions(StoredSessions(ledger, settings), Caller().key, settings, {})
    try:
        await ledger.open()
        yield partial(page_of, sessions)
    finally:
        await ledger.close()
