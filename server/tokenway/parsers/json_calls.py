"""For formats whose calls, or at least their arguments, are JSON."""

from itertools import count

from pydantic_core import from_json

from tokenway.parsers.call_objects import USUAL_KEYS, CallKeys, Layout, survey
from tokenway.parsers.drift.nesting import UNNAMED
from tokenway.parsers.json_values import JsonReader
from tokenway.parsers.literals import is_json, to_json
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.parsers.values import read_quoted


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

    def call_object(self, *, unmarked: bool = False, keys: CallKeys = USUAL_KEYS) -> Reading[None]:
        """Reads `{"name": ..., "arguments": ...}` after its opening brace.

        An unmarked object might be a JSON answer, so it is a call only if it names a known tool.
        """
        yield from self.call_members(unmarked=unmarked, keys=keys)
        self.end_call()

    def call_members(self, *, unmarked: bool, keys: CallKeys) -> Reading[None]:
        """As `call_object`, but the call is left open."""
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
