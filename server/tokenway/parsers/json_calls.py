"""For formats whose calls, or at least their arguments, are JSON."""

from itertools import count
from typing import NamedTuple

from pydantic_core import from_json

from tokenway.parsers.arguments import UNNAMED, WRAPPERS, Place
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.parsers.values import JsonReader, is_json, read_quoted, to_json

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


class JsonToolParser(ToolParser):
    """Valid arguments that fit the schema are passed on exactly as the model writes them."""

    closers: tuple[str, ...] = ()
    """Markers that end a call even if its brackets are not balanced."""
    starts: tuple[str, ...] = ()
    """Markers that start a call, and so end one that was left open."""

    @property
    def call_ends(self) -> tuple[str, ...]:
        return (*self.closers, *self.starts)

    def is_closed_by(self, marker: str) -> bool:
        return self.in_block and marker in self.closers

    @property
    def json(self) -> JsonReader:
        return JsonReader(self, closers=self.call_ends)

    def call_members(self, *, unmarked: bool, keys: CallKeys) -> Reading[None]:
        """Reads `{"name": ..., "arguments": ...}` after its first brace. The call stays open.

        An unmarked object might be a JSON answer, so it is a call only if it names a known tool.
        """
        start = len(self.unclaimed)
        layout = yield from survey(self, self.json, keys, unmarked=unmarked)
        # Starting the call claims all that was read, so its members are put back first.
        self.rewind(start)
        self.start_call(layout.name)
        if not layout.is_regular:
            self.slip("tool_call")
        yield from self._object(layout, keys)
        yield from self._late_arguments()

    def _object(self, layout: Layout, keys: CallKeys) -> Reading[None]:
        reader, places, call = self.json, count(), self.call
        is_flat = layout.arguments_at is None

        def read_member(_: str) -> Reading[None]:
            at, (key, written) = next(places), (yield from reader.key())
            if at == layout.arguments_at and layout.inner:
                yield from self.expect("{")
                yield from self._object(layout.inner, keys)
            elif at == layout.arguments_at:
                yield from self._arguments()
            elif at == layout.name_at or (
                key in keys.others and not (is_flat and call.awaits(key))
            ):
                yield from reader.skip_value()
            elif is_flat or call.awaits(key):
                self.slip("tool_call")
                yield from self.or_as_written(self._argument(key, written))
            else:
                self.stray(written)
                yield from reader.value(self.stray)

        yield from reader.items("}", read_member, is_outermost=True)
        yield from self.accept("}")
        self.unclaimed.clear()
        if not (call.ending or call.is_broken):
            call.close()

    def json_arguments(self) -> Reading[None]:
        yield from self._arguments()
        yield from self._late_arguments()

    def or_as_written(self, reading: Reading[None]) -> Reading[None]:
        """From where arguments cannot be read, the rest of the call is passed on as it is."""
        try:
            yield from reading
        except (Malformed, Ended):
            self.slip("tool_call")
            self.call.ending, self.call.is_broken = None, True
            if self.is_trial:
                raise
            self.arguments(self.give_back())
            yield from self.until(*self.call_ends, into=self.arguments, consume=False)

    def _arguments(self) -> Reading[None]:
        first = yield from self.peek()
        self.unclaimed.clear()
        yield from self.or_as_written(self._members() if first == "{" else self._other_value())

    def _members(self) -> Reading[None]:
        reader = self.json

        def read_member(lead: str) -> Reading[None]:
            key, written = yield from reader.key()
            yield from self._argument(key, written, lead)

        yield from self.expect("{", ",")
        space = yield from reader.items("}", read_member, is_outermost=True)
        yield from self.accept("}")
        self.unclaimed.clear()
        self.call.close(space)

    def _argument(self, key: str, written: str, lead: str = "") -> Reading[None]:
        first, call = (yield from self.peek()), self.call
        self.unclaimed.clear()
        call.start(key, lead=lead, written=written, is_object=first == "{")
        types = call.place.member(key).types if first == '"' and self.out.mends else set()
        if types & {"array", "object"} and "string" not in types:
            self.out.flag("tool_arguments")
            yield from read_quoted(self, self.json, (yield from self.expect('"')))
        else:
            yield from self.json.value(self.arguments)

    def _late_arguments(self) -> Reading[None]:
        """Those that follow a closing brace which came too soon."""
        call = self.call
        while call.ending and call.declared - call.keys:
            if not call.awaits((yield from self.ahead(self._next_key()))):
                return
            self.slip("tool_arguments")
            yield from self.or_as_written(self._members())

    def _next_key(self) -> Reading[str]:
        yield from self.expect(",")
        yield from self.expect('"')
        key, _ = yield from self.read_name('"')
        yield from self.expect(":")
        return key

    def _other_value(self) -> Reading[None]:
        """Models also write nothing or null for no arguments, or the object inside a string."""
        pieces: list[str] = []
        if not (yield from self.look(*self.call_ends)):
            yield from self.json.value(pieces.append)
        written = "".join(pieces)
        self.tolerate("tool_arguments")
        inner = from_json(written) if written.startswith('"') and is_json(written) else ""
        if self.out.repairs and inner.lstrip()[:1] == "{" and to_json(inner, self.out.vocabulary):
            self.unclaimed[:] = [inner.strip()]
            self.rewind()
            yield from self._members()
            return
        if written not in ("", "null", '""', "[]"):
            self.slip("tool_arguments")
            self.call.start(UNNAMED)
            self.arguments(written)
        self.unclaimed.clear()
        self.call.close()


def survey(
    parser: ToolParser,
    reader: JsonReader,
    keys: CallKeys,
    *,
    unmarked: bool,
    is_inner: bool = False,
) -> Reading[Layout]:
    """Finds out which members of a JSON object are a call's name and its arguments.

    It reads no further than it must, so that the arguments can stream. Nothing is passed on.
    """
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
