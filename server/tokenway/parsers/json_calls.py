"""For formats whose calls, or at least their arguments, are JSON."""

from typing import NamedTuple

from pydantic_core import from_json

from tokenway.parsers.scanner import Malformed, Reading, Sink
from tokenway.parsers.tools import ToolParser


class CallKeys(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str = "name"
    arguments: tuple[str, ...] = ("arguments", "parameters")
    others: tuple[str, ...] = ("type",)


USUAL_KEYS = CallKeys()


class JsonToolParser(ToolParser):
    """Arguments are passed on exactly as the model writes them, never parsed and written again."""

    closers: tuple[str, ...] = ()
    """Markers that end a call even if its brackets are not balanced."""

    def call_object(self, *, unmarked: bool = False, keys: CallKeys = USUAL_KEYS) -> Reading[None]:
        """Reads `{"name": ..., "arguments": ...}` after its opening brace.

        An unmarked object might be a JSON answer, so it is a call only if it names a known tool.
        """
        name: str | None = None
        early_arguments, known = "", (keys.name, *keys.arguments, *keys.others)
        while (yield from self.expect('"', "}")) != "}":
            key, _ = yield from self.read_name('"')
            yield from self.expect(":")
            if key in keys.arguments and name is not None and not self.in_call:
                self.start_call(name)
                yield from self.json_arguments()
            elif unmarked and not self.in_call and key not in known:
                raise Malformed
            elif key == keys.name and name is None:
                name = self._string((yield from self._whole_value()))
                if unmarked and name not in self.tools:
                    raise Malformed
            else:
                value = yield from self._whole_value()
                early_arguments = value if key in keys.arguments else early_arguments
            if (yield from self.expect(",", "}")) == "}":
                break
        if not self.in_call:
            early_arguments = self._unwrapped(early_arguments)
            self.start_call(name or "")
            self.arguments(early_arguments)
        self.end_call()

    def json_arguments(self) -> Reading[None]:
        if (yield from self.peek()) == "{":
            yield from self._value(self.arguments)
            return
        start = len(self.unclaimed)
        try:
            yield from self._value(None)
        finally:
            self.arguments(self._unwrapped("".join(self.unclaimed[start:])))

    def _unwrapped(self, value: str) -> str:
        """Models sometimes write null for no arguments, or the object inside a string."""
        try:
            return self._string(value)
        except Malformed:
            return "" if value.strip() == "null" else value

    def _string(self, value: str) -> str:
        try:
            text = from_json(self.out.vocabulary.from_symbols(value))
        except ValueError:
            raise Malformed from None
        if not isinstance(text, str):
            raise Malformed
        return text

    def _whole_value(self) -> Reading[str]:
        yield from self.peek()
        start = len(self.unclaimed)
        yield from self._value(None)
        return "".join(self.unclaimed[start:])

    def _value(self, into: Sink | None) -> Reading[None]:
        if (yield from self.peek()) not in '{["':
            yield from self.until(",", "}", *self.closers, into=into, consume=False)
            return
        depth, in_string = 0, False
        while True:
            markers = ('"', '\\"', "\\\\") if in_string else ('"', *"{}[]", *self.closers)
            marker = yield from self.until(*markers, into=into)
            if marker in self.closers:
                self.unclaimed.pop()
                raise Malformed
            if into:
                into(marker)
            in_string ^= marker == '"'
            depth += (marker in "{[") - (marker in "}]")
            if not depth and not in_string:
                return
