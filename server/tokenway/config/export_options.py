"""The options of `tokenway export`."""

from typing import Annotated, Literal

from pydantic import Field, HttpUrl

from tokenway.config.values import OptionalPath, Options, Secret

EXPORT_VARIABLES = ("api_key", "store", "store_password")
"""Those of the server, so that the command works as it is in the server's container."""


class ExportOptions(Options):
    """What to export, and from where"""

    url: HttpUrl | None = None
    """The server. Without it and --store, http://127.0.0.1:8000."""
    uds: OptionalPath = None
    """Reach the server through this Unix socket."""
    ssl_ca_certs: OptionalPath = None
    """The authorities to trust for an https --url, in place of the system's."""
    ssl_certfile: OptionalPath = None
    """This client's certificate, for a server that asks for one."""
    ssl_keyfile: OptionalPath = None
    """That certificate's private key, unless it is in the same file."""
    api_key: Secret | None = None
    """The key to send. An admin's key sees every key's sessions."""
    store: Secret | None = None
    """Read all keys' sessions from this store, with no server."""
    store_password: Secret | None = None
    """Valkey's password, for a --store that has none."""
    session: list[str] = []
    """The id of a session to export. Without it, all are that fit the other flags."""
    search: str | None = Field(default=None, max_length=1024)
    """Export the sessions with this text in their id, key, models, preview or metadata."""
    key: str | None = Field(default=None, max_length=140)
    """Only the sessions of the key of this name."""
    group: str | None = Field(default=None, max_length=128)
    """Only the sessions of this group."""
    closed: bool = False
    """Only the closed sessions. The command then prints a cursor."""
    cursor: int | None = Field(default=None, ge=0, lt=2**53)
    """Only the sessions that were closed since the export which printed this cursor."""
    weight_version: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(
        [], max_length=256
    )
    """Only the trajectories in which all tokens to train on were sampled by these versions."""
    rewarded: bool = False
    """Only the trajectories that have a reward."""
    format: Literal["auto", "jsonl", "parquet"] = "auto"
    """auto is Parquet for a name that ends in .parquet, which needs the parquet extra."""

    @property
    def is_only_closed(self) -> bool:
        return self.closed or self.cursor is not None
