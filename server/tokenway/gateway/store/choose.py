"""Which store `--store` asks for."""

import os
from pathlib import Path

from tokenway.core import metrics
from tokenway.core.errors import SetupError
from tokenway.gateway.store.base import Store
from tokenway.gateway.store.sqlite import SqliteStore

_SQLITE = "sqlite:///"


def create_store(url: str | None, workers: int = 1, *, must_exist: bool = False) -> Store:
    if url is None or url == f"{_SQLITE}:memory:":
        # With one process the variable is the user's or vLLM's, and its folder may outlast us.
        shared = os.environ.get(metrics.SHARED_DIRECTORY) if workers > 1 else None
        return SqliteStore(Path(shared, "store.sqlite") if shared else None)
    if url.startswith(_SQLITE) and url != _SQLITE:
        path = Path(url.removeprefix(_SQLITE)).expanduser().absolute()
        if not path.parent.is_dir():
            raise SetupError(
                f"--store: there is no folder {path.parent}. "
                "An absolute path makes four slashes, as in sqlite:////var/lib/tokenway.db."
            )
        if must_exist and not path.is_file():
            raise SetupError(f"--store: there is no file {path}.")
        return SqliteStore(path)
    if url.partition("://")[0] in ("valkey", "valkeys", "redis", "rediss"):
        from tokenway.gateway.store.valkey import ValkeyStore

        return ValkeyStore(url)
    raise SetupError("--store takes sqlite:///PATH or valkey://HOST:PORT/DB.")
