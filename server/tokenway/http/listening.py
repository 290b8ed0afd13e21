"""The socket that the server listens on: a TCP port, or a Unix socket's file."""

import hashlib
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import SetupError


@contextmanager
def listening(settings: ServerSettings) -> Iterator[socket.socket]:
    """Binds, and removes a Unix socket's file at the end."""
    listener = bind(settings)
    try:
        with listener:
            yield listener
    finally:
        if settings.uds:
            with suppress(OSError):
                _remove_if_stale(settings.uds)


def bind(settings: ServerSettings, *, shared: bool = False) -> socket.socket:
    """Takes the address without listening yet, so a clash shows before the model is loaded."""
    try:
        listener = _bind_file(settings.uds) if settings.uds else _bind_port(settings, shared)
    except OSError as error:
        address = settings.uds or f"{settings.host}:{settings.port}"
        raise SetupError(f"Cannot listen on {address}: {error.strerror or error}.") from None
    # An engine that is told to fork must not keep the address after we are gone.
    os.register_at_fork(after_in_child=listener.close)
    return listener


def _bind_port(settings: ServerSettings, is_shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
    listener.bind((settings.host, settings.port))
    return listener


def _bind_file(path: Path) -> socket.socket:
    if not path.parent.is_dir():
        raise OSError(f"there is no folder {path.parent}")
    with suppress(FileNotFoundError):
        _remove_if_stale(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    listener.bind(str(path))
    return listener


def _remove_if_stale(path: Path) -> None:
    """A server that is killed leaves its file behind. Raises `OSError` for any other file."""
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError("a file of that name exists, and it is no socket")
    # A stream would also be refused by a server that is still loading its model. A datagram is
    # refused only if no process has the socket, and is otherwise of the wrong type.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, suppress(OSError):
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()


def name_of(listener: socket.socket) -> str:
    """What tells a server from the others on its machine, and is the same after a restart."""
    if listener.family != socket.AF_UNIX:
        return str(listener.getsockname()[1])
    path = Path(listener.getsockname()).resolve()
    return f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def url_of(listener: socket.socket, settings: ServerSettings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.uds:
        return f"{scheme}://localhost{settings.root_path} through the socket {settings.uds}"
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{settings.root_path}"
