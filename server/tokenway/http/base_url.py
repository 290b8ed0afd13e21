"""What a client's base URL adds to a route: `/models/NAME`, `/sessions/ID`, or both."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from starlette.types import Scope

from tokenway.http.routes import page

_MOST_SLASHES = 32
"""In a model's name, unless they are written as %2F."""
_IN_SESSION = re.compile(r"/sessions/(?P<id>.*?)(?P<route>/v1/.*)", re.DOTALL)
_SESSION = re.compile(r"/sessions/(?P<id>[^/]*)(?P<rest>/.*)", re.DOTALL)
_MODELS = "/models/"


class Address(NamedTuple):
    route: str
    model: str | None = None
    session: str | None = None


def address_of(scope: Scope) -> Address:
    """Under a base URL, a slash at the end is dropped: the router would redirect out of it."""
    path: str = scope["path"]
    if _MODELS in path:
        routes = [route for route in scope["app"].routes if not page.has_path(route.path)]
        for address in _readings(scope["raw_path"].decode("latin-1").rstrip("/")):
            if any(route.path_regex.match(address.route) for route in routes):
                return address
    if found := _IN_SESSION.fullmatch(path):
        return Address(found["route"].rstrip("/"), session=found["id"])
    return Address(path)


def _readings(raw_path: str) -> Iterator[Address]:
    """A name may hold slashes, so it may end at any of them. The shortest name comes first."""
    session = None
    if found := _SESSION.fullmatch(raw_path):
        session, raw_path = unquote(found["id"]), found["rest"]
    if not raw_path.startswith(_MODELS):
        return
    parts = raw_path.removeprefix(_MODELS).split("/", _MOST_SLASHES + 1)
    for end in range(1, len(parts)):
        name, rest = unquote("/".join(parts[:end])), "/".join(["", *parts[end:]])
        if name:
            yield Address(unquote(rest), name, session)
            if session is None and (found := _SESSION.fullmatch(rest)):
                yield Address(unquote(found["rest"]), name, unquote(found["id"]))
