"""Adjust and say so: what happens when a request cannot be served exactly as written."""

import re
from collections.abc import Mapping

from tokenway.core.errors import InvalidRequest

STRICT_NOTE = " This model is strict, so it adjusts no request."
_INDEX = re.compile(r"\[\d+\]")
_QUOTED = re.compile(r"(?<=`)[\w.\[\]]+(?=`)")
_MOST_INDEXED = 32
"""Further fields lose their indices, since clients and proxies refuse a long header."""
_MOST_PLACED = 256
"""Further causes lose theirs, so that a long history hides no cause of another kind."""
_LONGEST_NAME = 200


class Adjustments:
    """The fields of one request that were adjusted, and why. A strict model refuses instead."""

    def __init__(self, *, strict: bool = False) -> None:
        self.is_strict = strict
        self.spellings: Mapping[str, str] = {}
        """The request's own name for each field that it spells otherwise than the pipeline."""
        self._fields: dict[str, None] = {}
        self._counts: dict[tuple[str, str], int] = {}

    def add(self, field: str, cause: str, *, is_counted: bool = False) -> None:
        """`cause` is a sentence on why the field cannot be served as it is.

        Several steps may find the same cause, so it adds up only if it `is_counted`.
        """
        if self.is_strict:
            raise self.respelled(InvalidRequest(cause + STRICT_NOTE, field))
        field, cause = self._own_name(field), self._in_own_names(cause)
        if len(self._fields) >= _MOST_INDEXED and field not in self._fields:
            field = _INDEX.sub("", field)
        if len(self._counts) >= _MOST_PLACED and (field, cause) not in self._counts:
            cause = _INDEX.sub("[*]", cause)
        self._fields[field] = None
        self._counts[field, cause] = self._counts.get((field, cause), 0) * is_counted + 1

    @property
    def fields(self) -> list[str]:
        return list(self._fields)

    def explained(self) -> list[tuple[str, str]]:
        """Every cause, with its field."""
        return [
            (field, cause if count == 1 else f"{cause} There are {count} of these.")
            for (field, cause), count in self._counts.items()
        ]

    def respelled(self, error: InvalidRequest) -> InvalidRequest:
        """Changes the error, so that it names fields as the request does."""
        error.param = error.param and self._own_name(error.param)
        error.message = self._in_own_names(error.message)
        error.args = (error.message,)
        return error

    def _own_name(self, field: str) -> str:
        for name, own in self.spellings.items():
            if field == name or field.startswith((f"{name}.", f"{name}[")):
                return own + field.removeprefix(name)
        return field

    def _in_own_names(self, text: str) -> str:
        return _QUOTED.sub(lambda name: self._own_name(name[0]), text) if self.spellings else text


def left_out_note(kind: str, name: str | None, reason: str) -> str:
    """It stands in the prompt, as in `[Left out: audio "a.wav". This model cannot take it.]`."""
    return f"[Left out: {kind}{_quoted(' ', name)}. {reason}]"


def document_note(text: str, name: str | None) -> str:
    return f"<document{_quoted(' name=', name)}>\n{text}\n</document>"


def _quoted(lead: str, name: str | None) -> str:
    return f'{lead}"{name[:_LONGEST_NAME]}"' if name else ""
