"""Finds out which members of a JSON object are a call's name and its arguments."""

from itertools import count
from typing import NamedTuple

from tokenway.parsers.drift.nesting import WRAPPERS
from tokenway.parsers.json_values import JsonReader
from tokenway.parsers.places import Place
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.tools import ToolParser

_NAME_KEYS = ("name", "tool_name", "tool", "function", "function_name")
_CALL_KEYS = ("function", "function_call", "tool_call")
"""Under these stands the call itself, as in OpenAI's replies."""


class CallKeys(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str | None = "name"
    """None if the name is itself the key of the arguments."""
    arguments: tuple[str, ...] = ("arguments", "parameters")
    others: tuple[str, ...] = ("type", "id")


USUAL_KEYS = CallKeys()


class Layout(NamedTuple):
    name: str
    name_at: int | None
    arguments_at: int | None
    """None if they stand beside the name, or if there are none."""
    is_regular: bool
    inner: "Layout | None" = None
    """Of the object that stands at `arguments_at` and holds the call."""


def survey(
    parser: ToolParser,
    reader: JsonReader,
    keys: CallKeys,
    *,
    unmarked: bool,
    is_inner: bool = False,
) -> Reading[Layout]:
    """Reads no further than it must, so that the arguments can stream. Nothing is passed on."""
    name, name_at, arguments_at, is_regular = "", None, None, True
    place, beside = Place.of(None), set[str]()
    for at in count():
        if (yield from parser.peek()) == "}":
            break
        key, _ = yield from reader.key()
        first = yield from parser.peek()
        is_wrapper = key in WRAPPERS and first == "{" and key not in place.declared
        if not name and key in (keys.name, *_NAME_KEYS) and first in "\"'":
            name, name_at = (yield from reader.text()), at
            place, is_regular = Place.of(parser.tools.get(name)), is_regular and key == keys.name
            if unmarked and name not in parser.tools:
                raise Malformed
        elif not name and _is_name(parser, key, keys, unmarked=unmarked) and first in "{nN":
            return Layout(key, None, at, keys.name is None)
        elif not name and key in _CALL_KEYS and first == "{" and not is_inner:
            yield from parser.expect("{")
            inner = yield from survey(parser, reader, keys, unmarked=unmarked, is_inner=True)
            return Layout(inner.name, None, at, False, inner)
        elif arguments_at is None and (key in keys.arguments or is_wrapper):
            usual = keys.arguments if parser.out.repairs else (keys.arguments[0], "arguments")
            arguments_at, is_regular = at, is_regular and key in usual
            if not name:
                yield from reader.skip_value()
        elif unmarked and key not in keys.others and key not in place.declared:
            raise Malformed
        else:
            beside.add(key)
            yield from reader.skip_value()
        if (name and arguments_at is not None) or not (yield from parser.skip(",")):
            break
    is_flat = arguments_at is None and not beside <= {*keys.others}
    if not name or (unmarked and is_flat and not place.required <= beside):
        raise Malformed
    if arguments_at is None and not is_flat:
        yield from parser.peek()
        if unmarked and parser.is_trial:  # An answer may well be just the name of a tool.
            raise Malformed
        is_regular &= parser.out.repairs
    return Layout(name, name_at, arguments_at, is_regular and not is_flat)


def _is_name(parser: ToolParser, key: str, keys: CallKeys, *, unmarked: bool) -> bool:
    if key in parser.tools:
        return keys.name is None or not unmarked
    return keys.name is None and not unmarked and key not in (*_CALL_KEYS, *WRAPPERS)
