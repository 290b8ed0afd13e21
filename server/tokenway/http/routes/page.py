"""The page at `/ui`. Its files hold no data, so they need no key; the calls that it makes do."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from fastapi import FastAPI, Request, Response

from tokenway.core.errors import NotFound

FILE_ROUTE = "/ui/{name:path}"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # An attached image is shown from its own bytes.
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-cache",  # After an upgrade, old and new modules must not mix.
}


class _File(NamedTuple):
    data: bytes
    media_type: str
    etag: str


def has_path(path: str) -> bool:
    return path == "/ui" or path.startswith("/ui/")


def _read(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, _File]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        elif media_type := _TYPES.get(entry.name.rpartition(".")[2]):
            data = entry.read_bytes()
            etag = f'"{hashlib.sha256(data).hexdigest()[:32]}"'
            yield prefix + entry.name, _File(data, media_type, etag)


@cache
def _files() -> dict[str, _File]:
    """A request's path is only ever a key of this, and never reaches the file system."""
    return dict(_read(files("tokenway.http") / "page"))


def _response(request: Request, name: str) -> Response:
    if (file := _files().get(name)) is None:
        raise NotFound("The page has no such file.")
    headers = _HEADERS | {"etag": file.etag}
    if file.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(file.data, headers=headers, media_type=file.media_type)


def add_routes(app: FastAPI) -> None:
    @app.api_route("/ui", methods=["GET", "HEAD"], include_in_schema=False)
    async def page(request: Request) -> Response:
        return _response(request, "index.html")

    @app.api_route(FILE_ROUTE, methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(request: Request, name: str) -> Response:
        if name in ("", "index.html"):  # Relative, since a proxy may have stripped a prefix.
            return Response(status_code=307, headers={"location": "../ui"})
        return _response(request, name)
