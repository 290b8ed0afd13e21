"""Exact token ids in, parsed replies out.

These names and those in `tokenway.plugins` are the public API; every other module is internal.
"""

from tokenway.errors import InvalidRequest, SetupError, TokenwayError
from tokenway.events import Call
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
