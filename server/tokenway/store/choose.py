"""Which store `--store` asks for."""

import logging
import os
from pathlib import Path

from tokenway.config.server_settings import ServerSettings
from tokenway.core import metrics
from tokenway.core.errors import SetupError
from tokenway.store.base import Store
from tokenway.store.sqlite import SqliteStore

logger = logging.getLogger(__name__)

MEMORY = "memory"
_SQLITE = "sqlite:///"


def _default_file(name: str) -> Path:
    """A relative XDG_STATE_HOME is not valid, by the specification of that variable."""
    home = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (home if home.is_absolute() else Path.home() / ".local/state") / f"tokenway/{name}.db"


def store_address(settings: ServerSettings, server_name: str) -> str:
    """That of `--store`, or else of the server's own file, whose folder it makes."""
    if settings.store:
        return settings.store.get_secret_value()
    try:
        path = _default_file(server_name)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # The latter, for a user without a home.
        raise SetupError(
            f"There is no place for the store ({error}). Give --store a file, as in "
            "sqlite:////data/tokenway.db, or `memory` to keep nothing."
        ) from None
    logger.info("the store is %s; --store chooses another", path)
    return f"{_SQLITE}{path}"


def create_store(address: str, workers: int = 1, *, must_exist: bool = False) -> Store:
    if address in (MEMORY, f"{_SQLITE}:memory:"):
        if must_exist:
            raise SetupError("--store: only the server can read its memory. Give it as --url.")
        if workers == 1:
            return SqliteStore()
        shared = Path(os.environ[metrics.SHARED_DIRECTORY], "store.sqlite")
        return SqliteStore(shared, forgotten_after=workers)
    if path := _sqlite_file(address):
        if not path.parent.is_dir():
            raise SetupError(
                f"--store: there is no folder {path.parent}. "
                "An absolute path makes four slashes, as in sqlite:////var/lib/tokenway.db."
            )
        if must_exist and not path.is_file():
            raise SetupError(f"--store: there is no file {path}.")
        return SqliteStore(path)
    if address.partition("://")[0] in ("valkey", "valkeys", "redis", "rediss"):
        from tokenway.store.valkey import ValkeyStore

        return ValkeyStore(address)
    raise SetupError("--store takes sqlite:///PATH, valkey://HOST:PORT/DB or memory.")


def _sqlite_file(address: str) -> Path | None:
    is_file = address.startswith(_SQLITE) and address != _SQLITE
    return Path(address.removeprefix(_SQLITE)).expanduser().absolute() if is_file else None
