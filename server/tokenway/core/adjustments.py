"""Adjust and say so: what happens when a request cannot be served exactly as written."""

import re

from tokenway.core.errors import InvalidRequest

STRICT_NOTE = " This model is strict, so it adjusts no request."
_INDEX = re.compile(r"\[\d+\]")
_MOST_INDEXED = 32
"""Further fields lose their indices, since clients and proxies refuse a long header."""


class Adjustments:
    """The fields of one request that were adjusted. A strict model refuses instead."""

    def __init__(self, *, strict: bool = False) -> None:
        self.is_strict = strict
        self.causes: dict[str, str] = {}
        """The first for each field."""

    def add(self, field: str, cause: str) -> None:
        """`cause` is a sentence on why the field cannot be served as it is."""
        if self.is_strict:
            raise InvalidRequest(cause + STRICT_NOTE, field)
        if len(self.causes) >= _MOST_INDEXED and field not in self.causes:
            field = _INDEX.sub("", field)
        self.causes.setdefault(field, cause)

    @property
    def fields(self) -> list[str]:
        return list(self.causes)
