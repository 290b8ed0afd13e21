"""Reads JSON and passes it on as it was written. Where it is not valid, it is made so if clear."""

import re

from tokenway.parsers.literals import LiteralReader, word_as_json
from tokenway.parsers.scanner import Malformed, Reading, Sink

_BARE_KEY = re.compile(r"\s*[\w$.-]+\s*")
_SPACES = " \t\r\n"
_LETTERS = '"\\/bfnrt'


class JsonReader(LiteralReader):
    comma = ","

    def _not_json(self) -> None:
        self._scanner.slip("tool_arguments")

    def _space(self) -> Reading[str]:
        start = len(self._scanner.unclaimed)
        yield from self._scanner.peek()
        space = "".join(self._scanner.unclaimed[start:])
        return " " if space.strip(_SPACES) else space

    def _bare_key(self, assignment: str) -> Reading[str]:
        key, end = yield from self._scanner.read_name(assignment, *'{}[],"', *self._closers)
        self._scanner.rewind(-1)
        if end != assignment or not _BARE_KEY.fullmatch(key):
            raise Malformed
        self._not_json()
        return key

    def _colon(self, assignment: str) -> Reading[str]:
        before = yield from self._space()
        yield from self._scanner.expect(assignment)
        return f"{before}:{(yield from self._space())}"

    def _word(self, write: Sink) -> Reading[None]:
        text = yield from self._read_word(*_SPACES)
        if (word := word_as_json(text)) is None:
            raise Malformed
        if word != text:
            self._not_json()
        write(word)

    def _escaped(self, text: str) -> str:
        escaped = super()._escaped(text)
        if escaped != self._scanner.out.vocabulary.from_symbols(text):
            self._not_json()
        return escaped

    def _ends_string(self, quote: str, inner_quotes: int, *ends: str) -> Reading[bool]:
        """Double quotes within a string come in pairs. Two that a space parts lack a comma."""
        scanner = self._scanner
        if quote == '"' and inner_quotes % 2:
            return False
        if (yield from super()._ends_string(quote, inner_quotes, *ends)):
            return True
        has_space = yield from scanner.ahead(self._space())
        return bool(has_space and (yield from scanner.look('"')))

    def _escape(self, quote: str) -> Reading[str]:
        """One that JSON does not know keeps its backslash, as a pattern or a path needs."""
        scanner, start = self._scanner, len(self._scanner.unclaimed)
        if quote != '"':
            return (yield from super()._escape(quote))
        if letter := (yield from scanner.accept(*_LETTERS)):
            return f"\\{letter}"
        if (yield from scanner.accept("u")):
            digits = yield from self._hex_digits(4)
            if len(digits) == 4 or scanner.cut_off:
                return f"\\u{digits}"
            scanner.rewind(start)
        if scanner.cut_off and (yield from scanner.is_at_end()):
            return "\\"
        self._not_json()
        if (yield from scanner.accept("'")):
            return "'"
        scanner.doubt("unknown_escape")
        return "\\\\"
