"""Exact token ids in, parsed replies out.

These names and those in `tokenway.plugins` are the public API; every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenway.core.errors import InvalidRequest, SetupError, TokenwayError
from tokenway.core.events import Call

if TYPE_CHECKING:
    from tokenway.offline import ChatFormat, Rendered, Reply, load

__all__ = [
    "Call",
    "ChatFormat",
    "InvalidRequest",
    "Rendered",
    "Reply",
    "SetupError",
    "TokenwayError",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imported when used: every vLLM process beside us imports this package, for its plugin."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("tokenway.offline"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
