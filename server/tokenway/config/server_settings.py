"""The options that a server has once, however many models it serves."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    NonNegativeFloat,
    PositiveFloat,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tokenway.config.limits import Limits
from tokenway.config.values import MIB, Count, Listed, OptionalPath, Options, Secret

_USER = re.compile(r"^((?:valkey|redis)s?://)(?:([^:@/]*)@)?(?!.*@)")
"""The start of an address that has no password."""
_PLAIN_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.~%!$&()*+,;=:@-]+)*")

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())
]


class ProcessSettings(Options):
    """The server"""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on."""
    uds: OptionalPath = None
    """The path of a Unix socket to listen on, in place of --host and --port."""
    root_path: str = Field(default="", max_length=1024)
    """The prefix under which a proxy shows the server, whether or not it strips that prefix."""
    workers: Count = 1
    """Processes that share the port, and any vLLM engine that the server starts."""
    store_password: Secret | None = None
    """Valkey's password, for a --store that has none. It needs no escaping."""
    store: Secret | None = None
    """Where quotas, usage, responses, replayed turns and sessions are kept: sqlite:///PATH,
    valkey://HOST:PORT/DB or memory. By default, in $XDG_STATE_HOME/tokenway/PORT.db."""
    cors_origin: Listed[str] = []
    """An origin that browsers may call from."""
    engine_control: bool = False
    """Let admins pause the engines and change their weights, with vLLM's routes for training."""
    disable_fastapi_docs: bool = False
    """Leave out /docs and /openapi.json."""
    heartbeat_interval: PositiveFloat = 15
    """Seconds of silence after which a stream gets a heartbeat."""
    drain_timeout: NonNegativeFloat = 120
    """Seconds that requests get to finish after SIGTERM."""
    log_level: LogLevel = "info"
    """The least level to log."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """auto is text on a terminal, and JSON elsewhere."""
    otlp_endpoint: HttpUrl | None = None
    """An OTLP/HTTP collector for traces. Needs the otel extra."""

    @field_validator("root_path")
    @classmethod
    def _as_prefix(cls, path: str) -> str:
        if not _PLAIN_PATH.fullmatch(path := f"/{path.strip('/')}".rstrip("/")):
            raise ValueError("it takes only the path of a URL, as in /llm or /team/llm")
        return path

    @field_validator("store")
    @classmethod
    def _with_password(cls, store: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if not (store and (password := info.data.get("store_password"))):
            return store
        escaped = quote(password.get_secret_value(), safe="")
        return SecretStr(_USER.sub(rf"\1\2:{escaped}@", store.get_secret_value()))


class AccessSettings(Options):
    """Keys without names or quotas (for those, see --config)"""

    api_key: Listed[Secret] = []
    """A key that clients must send."""
    api_key_file: Path | None = None
    """A file of such keys, one a line."""
    share_prefix_cache: bool = False
    """Let all keys use one prefix cache. Each can then test guesses at the others' prompts."""


class TlsSettings(Options):
    """TLS"""

    ssl_certfile: OptionalPath = None
    """The server's certificate and its chain, in PEM format. With it, the server speaks HTTPS."""
    ssl_keyfile: OptionalPath = None
    """The certificate's private key, unless it is in the same file."""
    ssl_ca_certs: OptionalPath = None
    """The authorities by which a client's certificate must be signed."""
    ssl_cert_reqs: int = Field(default=0, ge=0, le=2)
    """Whether a client shows a certificate: 0 is no, 1 is optional and 2 is required."""
    ssl_ciphers: str = ""
    """The ciphers for TLS 1.2, in OpenSSL's notation."""
    enable_ssl_refresh: bool = False
    """Use the certificate, the key and the authorities anew when their files change."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        given = [name for name in TlsSettings.model_fields if getattr(self, name)]
        if given and not self.ssl_certfile:
            flag = "--" + given[0].replace("_", "-")
            raise ValueError(f"{flag} needs --ssl-certfile, without which nothing is encrypted")
        if self.ssl_cert_reqs == 2 and not self.ssl_ca_certs:
            raise ValueError("--ssl-cert-reqs 2 needs --ssl-ca-certs, or no client could connect")
        return self


class StoredResponseSettings(Options):
    """Stored responses"""

    disable_stored_responses: bool = False
    """Store no response, whatever a request's `store` says."""
    stored_responses_bytes: Count | None = None
    """The size of all stored responses. By default 8 GiB in a file, and otherwise 256 MiB."""
    stored_responses_ttl: float = Field(default=30 * 86_400, gt=0, le=1e9)
    """Seconds for which a response is kept after the last request that used it."""


class RecordingSettings(Options):
    """Recorded sessions"""

    record: Literal["off", "sessions", "all"] = "off"
    """sessions records the requests under /sessions/ID/v1, and all the others too."""
    record_bytes: Count | None = None
    """The size of all sessions. By default 32 GiB in a file, and otherwise 1 GiB."""
    record_ttl: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds for which a session is kept after its last call or change. By default, for ever."""
    max_session_bytes: Count = 64 * MIB
    """The size at which a session takes no more requests."""


class ConnectionLimits(Options):
    """Limits on connections"""

    max_header_bytes: Count = 64 * 1024
    """The size of a request's first line and headers."""
    header_timeout: PositiveFloat = 30
    """Seconds in which they must arrive, and at most --stall-timeout."""
    max_pending_body_bytes: Count = 512 * MIB
    """The large bodies that one worker is receiving, or has not yet turned into prompts."""
    max_unread_bytes: Count = 512 * MIB
    """The replies that one worker holds for clients that are slow to read them."""
    max_concurrent_requests: Count = 8192
    """The POST requests that one worker handles at a time."""
    stall_timeout: PositiveFloat = 300
    """Seconds for which a client may leave a request unsent or a reply unread."""


SERVER_GROUPS = (
    ProcessSettings,
    AccessSettings,
    TlsSettings,
    StoredResponseSettings,
    RecordingSettings,
    ConnectionLimits,
    Limits,
)


class ServerSettings(
    ProcessSettings,
    AccessSettings,
    TlsSettings,
    StoredResponseSettings,
    RecordingSettings,
    ConnectionLimits,
    Limits,
):
    pass
