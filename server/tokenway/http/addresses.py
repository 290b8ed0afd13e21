"""Reads a request's path: the root path, a model's or a session's base URL, and the route.

The key check and the router both get the route from here, so they cannot read a path differently.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from starlette.routing import Route

from tokenway.http.routes import page

_MOST_SLASHES = 32
"""In a model's name, unless they are written as %2F."""
_IN_SESSION = re.compile(r"/sessions/(?P<id>.*?)(?P<route>(/inference)?/v1/.*)", re.DOTALL)
_SESSION = re.compile(r"/sessions/(?P<id>[^/]*)(?P<rest>/.*)", re.DOTALL)
_MODELS = "/models/"


class Address(NamedTuple):
    """A route, and what a client's base URL adds to it: `/models/NAME`, `/sessions/ID`, or both."""

    route: str
    model: str | None = None
    session: str | None = None


def address_of(raw_path: str, root_path: str, routes: Sequence[Route]) -> Address:
    """A proxy may have taken the root path off already, and a route may begin as it does."""
    if (below := below_root(raw_path, root_path)) == raw_path:
        return _address(raw_path, routes)
    readings = [_address(below, routes), _address(raw_path, routes)]
    return next((each for each in readings if _is_served(each.route, routes)), readings[0])


def below_root(raw_path: str, root_path: str) -> str:
    """The path as it is, if it does not begin with the root path."""
    if not root_path:
        return raw_path
    end = root_path.count("/") + 1
    parts = raw_path.split("/", end)
    is_below = unquote("/".join(parts[:end])) == unquote(root_path)
    return "/" + "".join(parts[end:]) if is_below else raw_path


def _is_served(path: str, routes: Sequence[Route]) -> bool:
    return any(route.path_regex.match(path) for route in routes)


def _address(raw_path: str, routes: Sequence[Route]) -> Address:
    """A slash at the end is dropped, since a redirect would have to know the client's base URL."""
    path = unquote(raw_path)
    if _MODELS in path:
        of_models = [route for route in routes if not page.has_path(route.path)]
        for address in _readings(raw_path.rstrip("/")):
            if _is_served(address.route, of_models):
                return address
    if found := _IN_SESSION.fullmatch(path):
        return Address(found["route"].rstrip("/"), session=found["id"])
    if path.endswith("/") and not _is_served(path, routes):
        return Address(path.rstrip("/") or "/")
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
