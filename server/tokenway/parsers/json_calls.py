"""For formats whose calls, or at least their arguments, are JSON."""

from typing import NamedTuple

from pydantic_core import from_json

from tokenway.parsers.scanner import Malformed, Reading, Sink
from tokenway.parsers.tools import ToolParser


class CallKeys(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str = "name"
    arguments: tuple[str, ...] = ("arguments", "parameters")
    others: tuple[str, ...] = ("type", "id")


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
        early_strays: list[str] = []
        while (yield from self.expect('"', "}")) != "}":
            key, _ = yield from self.read_name('"')
            yield from self.expect(":")
            is_arguments = key in keys.arguments and not (self.in_call or early_arguments)
            if is_arguments and name is not None:
                self._start_with(name, early_strays)
                yield from self.json_arguments()
            elif is_arguments:
                early_arguments = yield from self._whole_value()
            elif unmarked and not self.in_call and key not in known:
                raise Malformed
            elif key == keys.name and name is None:
                name = self._string((yield from self._whole_value()))
                if unmarked and name not in self.tools:
                    raise Malformed
            elif key in keys.others:
                yield from self._whole_value()
            elif self.in_call:
                self._keep_stray(f'"{key}": ')
                yield from self._value(self._keep_stray)
            else:
                early_strays += [f'"{key}": ', (yield from self._whole_value())]
            if (yield from self.expect(",", "}")) == "}":
                break
        if not self.in_call:
            early_arguments = self._unwrapped(early_arguments)
            self._start_with(name or "", early_strays)
            self.arguments(early_arguments)
        self.end_call()

    def _start_with(self, name: str, strays: list[str]) -> None:
        self.start_call(name)
        for text in strays:
            self._keep_stray(text)

    def _keep_stray(self, text: str) -> None:
        """A member that no call has is kept as content."""
        self.out.flag("tool_call")
        self._stray.append(text)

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
