"""Reads a value that is written as in a program, and passes it on as JSON while it arrives.

{'name': "Ana", 'vip': True, 'floors': (1, 2)}
{name:<|"|>Ana<|"|>,vip:true}
"""

import math
from contextlib import suppress
from json.encoder import encode_basestring
from string import hexdigits

from pydantic_core import from_json

from tokenway.parsers.output import Output
from tokenway.parsers.scanner import Ended, Malformed, Reading, Scanner, Sink
from tokenway.tokens.vocabulary import Vocabulary

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
DEEPEST = 64
_QUOTES = ("'", '"', "'''", '"""')
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_AFTER_VALUE = ",)]}"
_ESCAPES = dict(zip("\\'\"/abfnrtv0", "\\'\"/\a\b\f\n\r\t\v\0", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CHUNK = 256


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class LiteralReader:
    def __init__(self, scanner: Scanner, string: str = "") -> None:
        """`string` is the pattern of a string that is written raw between two markers."""
        self._scanner = scanner
        self._raw_opening, _, self._raw_closing = string.partition("{value}")
        self.quotes = (*_QUOTES, self._raw_opening) if string else _QUOTES

    def value(self, write: Sink, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        opening = yield from scanner.skip(*self.quotes, *_BRACKETS)
        if opening is None:
            yield from self._word(write)
        elif opening in self.quotes:
            yield from self.string(opening, write)
        elif depth == DEEPEST:
            raise Malformed
        else:
            yield from self._members(opening, write, depth + 1)

    def _members(self, opening: str, write: Sink, depth: int) -> Reading[None]:
        scanner, closing, is_object = self._scanner, _BRACKETS[opening], opening == "{"
        write("{" if is_object else "[")
        separator = ""
        while not (yield from scanner.skip(closing)):
            yield from scanner.peek()
            write(separator)
            separator = ", "
            if is_object:
                yield from self._key(write)
            yield from self.value(write, depth)
            if (yield from scanner.expect(",", closing)) == closing:
                break
        write("}" if is_object else "]")

    def _key(self, write: Sink) -> Reading[None]:
        if quote := (yield from self._scanner.skip(*self.quotes)):
            yield from self.string(quote, write)
            yield from self._scanner.expect(":")
        else:
            key, _ = yield from self._scanner.read_name(":")
            write(f'"{self._escaped(key.strip())}"')
        write(": ")

    def _word(self, write: Sink) -> Reading[None]:
        """One that is neither a number nor a constant arrives as a string."""
        scanner, start = self._scanner, len(self._scanner.unclaimed)
        try:
            yield from scanner.until(*_AFTER_VALUE, consume=False)
        except Ended:
            write("".join(scanner.unclaimed[start:]).lstrip())
            raise
        text = scanner.out.vocabulary.from_symbols("".join(scanner.unclaimed[start:])).strip()
        if is_json(word := PYTHON_WORDS.get(text, text)):
            write(word)
            return
        with suppress(ValueError):
            if math.isfinite(number := float(text)):
                write(repr(number))
                return
        scanner.out.flag("tool_arguments")
        write(encode_basestring(text))

    def _escaped(self, text: str) -> str:
        return encode_basestring(self._scanner.out.vocabulary.from_symbols(text))[1:-1]

    def string(self, quote: str, write: Sink) -> Reading[None]:
        """What follows an opening quote."""
        scanner = self._scanner

        def write_text(text: str) -> None:
            write(self._escaped(text))

        write('"')
        if quote == self._raw_opening:
            yield from scanner.until(self._raw_closing, into=write_text)
            write('"')
            return
        while True:
            if (yield from scanner.until(quote, "\\", into=write_text)) == "\\":
                write((yield from self._escape()))
                continue
            # Some templates leave quotes unescaped, and models follow them.
            start = len(scanner.unclaimed)
            if (yield from scanner.peek()) in f"{_AFTER_VALUE}:":
                write('"')
                return
            write_text(quote + "".join(scanner.unclaimed[start:]))

    def _escape(self) -> Reading[str]:
        """As JSON. One that Python does not know keeps its backslash."""
        letter = yield from self._scanner.accept(*_ESCAPES, *_HEX_DIGITS)
        if letter in _ESCAPES:
            return self._escaped(_ESCAPES[letter])
        if letter is None:
            return "" if self._scanner.cut_off else "\\\\"
        digits = ""
        while len(digits) < _HEX_DIGITS[letter]:
            if (digit := (yield from self._scanner.accept(*hexdigits))) is None:
                return f"\\\\{letter}{digits}"
            digits += digit
        if (code := int(digits, 16)) > 0x10FFFF:
            return f"\\\\{letter}{digits}"
        return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else self._escaped(chr(code))


class _WholeLiteral(Scanner):
    json: str | None = None

    def parse(self) -> Reading[None]:
        pieces: list[str] = []
        yield from LiteralReader(self).value(pieces.append)
        yield from self.expect(",")
        self.unclaimed.clear()
        self.json = "".join(pieces)


def to_json(text: str, vocabulary: Vocabulary) -> str | None:
    """The JSON of a whole value in JSON's or Python's spelling. None if the text is neither."""
    if is_json(text):
        return text.strip()
    scanner = _WholeLiteral(Output(vocabulary))
    for start in range(0, len(text), _CHUNK):
        scanner.feed(text[start : start + _CHUNK])
    scanner.feed(",")  # It ends a word, as it would in a list.
    scanner.finish(cut_off=False)
    return None if scanner.out.malformed or scanner.out.events else scanner.json
