"""Adjust and say so: what happens when a request cannot be served exactly as written."""

from tokenway.core.errors import InvalidRequest


class Adjustments:
    """The fields of one request that were adjusted. A strict model refuses instead."""

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self._fields: dict[str, None] = {}

    def add(self, field: str, cause: str) -> None:
        """`cause` is a sentence on why the field cannot be served as it is."""
        if self._strict:
            raise InvalidRequest(f"{cause} This model is strict, so it adjusts no request.", field)
        self._fields[field] = None

    @property
    def fields(self) -> list[str]:
        return list(self._fields)
