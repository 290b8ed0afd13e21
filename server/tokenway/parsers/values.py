"""Reads one value, in JSON, as in a program or bare, and passes it on as JSON while it arrives."""

import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from json.encoder import encode_basestring
from string import hexdigits

from pydantic_core import from_json

from tokenway.parsers.output import Output, Write
from tokenway.parsers.scanner import Ended, Malformed, Reading, Scanner, T
from tokenway.parsers.tools import ToolParser
from tokenway.tokens.vocabulary import Vocabulary

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
DEEPEST = 64
_QUOTES, _LONG_QUOTES = ("'", '"'), ("'''", '"""')
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_AFTER_VALUE = ",)]}"
_PADDED = re.compile(r"[+-]?0[\d_]")
_EXPRESSION = re.compile(r"""[(\[{"]|^\w{1,2}'.*'$""")
_ESCAPES = dict(zip("\\'\"/abfnrtv0", "\\'\"/\a\b\f\n\r\t\v\0", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}

_BARE_KEY = re.compile(r"\s*[\w$.-]+\s*")
_SPACES = " \t\r\n"
_LETTERS = '"\\/bfnrt'

_TYPES_BY_START = {
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
    '"': "string",
    **dict.fromkeys("-0123456789", "number"),
}
_WORDS = {*PYTHON_WORDS, *PYTHON_WORDS.values()}
_LONGEST_WORD = max(map(len, _WORDS))


class LiteralReader:
    """Reads a value that is written as in a program.

    What it has read and not yet written stays unclaimed, so that it can be read again.

    {'name': "Ana", 'vip': True, 'floors': (1, 2)}
    {name:<|"|>Ana<|"|>,vip:true}
    """

    comma = ", "

    def __init__(self, scanner: Scanner, string: str = "", closers: Collection[str] = ()) -> None:
        """`string` is the pattern of a string that is written raw between two markers.

        `closers` end a call, and show that the bracket around its arguments is missing.
        """
        self._scanner, self._closers = scanner, closers
        self._raw_opening, _, self._raw_closing = string.partition("{value}")
        quotes = _QUOTES + _LONG_QUOTES * scanner.out.may_drift  # No grammar has long ones.
        self.quotes = (*quotes, self._raw_opening) if string else quotes

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        opening = yield from self._scanner.skip(*self.quotes, *_BRACKETS)
        if opening is None:
            yield from self._word(write)
        elif opening in self.quotes:
            yield from self.string(opening, write)
        elif depth == DEEPEST:
            raise Malformed
        else:
            yield from self._container(opening, write, depth + 1)

    def skip_value(self) -> Reading[None]:
        return self.value(lambda _: None)

    def text(self) -> Reading[str]:
        """The value of the string that comes next."""
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return _unquoted("".join(pieces))

    def _container(self, opening: str, write: Write, depth: int) -> Reading[None]:
        def read_item(lead: str) -> Reading[None]:
            write(lead)
            if opening == "{":
                write((yield from self._member_key()))
            yield from self.value(write, depth)

        if opening == "(":
            self._not_json()
        write("{" if opening == "{" else "[")
        space = yield from self.items(_BRACKETS[opening], read_item)
        yield from self._scanner.accept(_BRACKETS[opening])
        write(space + ("}" if opening == "{" else "]"))

    def _member_key(self) -> Reading[str]:
        is_quoted = yield from self._scanner.look(*self.quotes)
        key, written = yield from self.key()
        if not (is_quoted or self._raw_opening):
            self._scanner.tolerate("tool_arguments")
        if self._raw_opening and self._raw_opening in key and not is_quoted:
            raise Malformed
        return written

    def items(
        self, closing: str, read_item: Callable[[str], Reading[None]], *, is_outermost: bool = False
    ) -> Reading[str]:
        """Reads up to the closing bracket, and returns the JSON that goes before it.

        `read_item` is given the JSON that goes before the item. Only the outermost bracket may be
        missing, since an inner one could have stood in several places.
        """
        scanner, lead, is_after_item = self._scanner, "", False
        while True:
            if is_outermost and not lead and (yield from self._is_call_over(closing)):
                scanner.slip("tool_call")
                return ""
            space = yield from self._space()
            if (yield from scanner.look(closing)):
                if lead:
                    self._not_json()
                return space
            if not is_after_item:
                yield from read_item(lead + space)
                lead, is_after_item = "", True
                continue
            if not (yield from scanner.accept(",")):
                if not (space and (yield from scanner.look('"'))):
                    raise Malformed
                self._not_json()
            lead, is_after_item = space + self.comma, False

    def _is_call_over(self, closing: str) -> Reading[bool]:
        scanner, start = self._scanner, len(self._scanner.unclaimed)
        if (yield from scanner.look(closing)):
            return False
        yield from scanner.skip("]")  # That of a list of calls.
        is_over = bool((yield from scanner.look(*self._closers))) or (
            (yield from scanner.is_at_end()) and not scanner.cut_off
        )
        scanner.rewind(start)
        return is_over

    def _space(self) -> Reading[str]:
        """Skips whitespace, and returns what JSON gets for it."""
        yield from self._scanner.peek()
        return ""

    def _not_json(self) -> None:
        """Called for a spelling that JSON lacks."""

    def key(self, assignment: str = ":") -> Reading[tuple[str, str]]:
        """A key, and the JSON for all from there to its value."""
        scanner = self._scanner
        if quote := (yield from scanner.skip(*self.quotes)):
            pieces: list[str] = []
            yield from self.string(quote, pieces.append, assignment)
            written = "".join(pieces)
            return _unquoted(written), written + (yield from self._colon(assignment))
        key = scanner.out.vocabulary.from_symbols((yield from self._bare_key(assignment))).strip()
        return key, encode_basestring(key) + (yield from self._colon(assignment))

    def _bare_key(self, assignment: str) -> Reading[str]:
        key, _ = yield from self._scanner.read_name(assignment)
        self._scanner.rewind(-1)
        return key

    def _colon(self, assignment: str) -> Reading[str]:
        yield from self._scanner.expect(assignment)
        return ": "

    def _read_word(self, *ends: str) -> Reading[str]:
        scanner, start = self._scanner, len(self._scanner.unclaimed)
        try:
            yield from scanner.until(*ends, *_AFTER_VALUE, *self._closers, consume=False)
        except Ended:
            if scanner.cut_off:
                raise
        word = scanner.spell_value("".join(scanner.unclaimed[start:])).strip()
        if not word:
            raise Malformed
        return word

    def _word(self, write: Write) -> Reading[None]:
        """One that is no number, no constant and no piece of code arrives as a string."""
        text = yield from self._read_word()
        if (word := _word_as_json(text)) is None:
            if _EXPRESSION.search(text):
                raise Malformed
            self._scanner.slip("tool_arguments")
        write(word or encode_basestring(text))

    def _escaped(self, text: str) -> str:
        return encode_basestring(self._scanner.spell_value(text))[1:-1]

    def string(self, quote: str, write: Write, *ends: str) -> Reading[None]:
        """What follows an opening quote. Besides what ends any value, `ends` may come next."""
        scanner, inner_quotes = self._scanner, 0

        def write_text(text: str) -> None:
            write(self._escaped(text))

        def text_until(*markers: str) -> Reading[str]:
            return scanner.as_string(scanner.until(*markers, into=write_text, claim=False))

        if quote != '"':
            self._not_json()
        write('"')
        if quote == self._raw_opening:
            yield from text_until(self._raw_closing)
            write('"')
            return
        if self._raw_opening:
            scanner.tolerate("tool_arguments")
        while True:
            if (yield from text_until(quote, "\\")) == "\\":
                write((yield from self._escape(quote)))
            elif (yield from self._ends_string(quote, inner_quotes, *ends)):
                write('"')
                return
            elif not inner_quotes and (yield from scanner.ahead(self._operator())):
                raise Malformed
            else:  # Some templates leave quotes unescaped, and models follow them.
                scanner.tolerate("tool_arguments")
                scanner.doubt("inner_quote")
                inner_quotes += 1
                write_text(quote)

    def _operator(self) -> Reading[str | None]:
        """One that makes the string before it part of an expression."""
        yield from self._scanner.expect("+")
        return (yield from self._scanner.accept(" ", *self.quotes))

    def _ends_string(self, quote: str, inner_quotes: int, *ends: str) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.look(*ends, *_AFTER_VALUE, ":", *self._closers)):
            return True
        return (yield from scanner.is_at_end())

    def _escape(self, quote: str) -> Reading[str]:
        """As JSON. One that Python does not know keeps its backslash."""
        letter = yield from self._scanner.accept(*_ESCAPES, *_HEX_DIGITS)
        if letter in _ESCAPES:
            return self._escaped(_ESCAPES[letter])
        if letter is None:
            self._scanner.doubt("unknown_escape")
            return "" if self._scanner.cut_off else "\\\\"
        digits = yield from self._hex_digits(_HEX_DIGITS[letter])
        if len(digits) < _HEX_DIGITS[letter] or (code := int(digits, 16)) > 0x10FFFF:
            self._scanner.doubt("unknown_escape")
            return f"\\\\{letter}{digits}"
        return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else self._escaped(chr(code))

    def _hex_digits(self, most: int) -> Reading[str]:
        digits = ""
        while len(digits) < most and (digit := (yield from self._scanner.accept(*hexdigits))):
            digits += digit
        return digits


class JsonReader(LiteralReader):
    """Passes JSON on as it was written. Where it is not valid, it is made so if that is clear."""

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

    def _word(self, write: Write) -> Reading[None]:
        text = yield from self._read_word(*_SPACES)
        if (word := _word_as_json(text)) is None:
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


def read_bare(
    parser: ToolParser,
    read_text: Callable[[Write], Reading[T]],
    types: Collection[str],
    *,
    is_python_usual: bool,
) -> Reading[T]:
    """Gives a value that is written bare its type, by the tool's schema.

    A string streams; another value is checked once it is whole.
    """
    held: list[str] = []
    length, is_text = 0, set(types) == {"string"}

    def receive(text: str) -> None:
        nonlocal length, is_text
        text = parser.spell_value(text)
        if not is_text:
            held.append(text)
            was_short, length = length <= _LONGEST_WORD, length + len(text)
            if not was_short or length <= _LONGEST_WORD:
                return
            if not (is_text := _is_surely_text(text := "".join(held), types)):
                return
            parser.arguments('"')
        parser.arguments(encode_basestring(text)[1:-1])

    parser.arguments('"' if is_text else "")
    try:
        result = yield from read_text(receive)
    except Ended:
        parser.arguments("" if is_text else "".join(held))
        raise
    if is_text:
        parser.arguments('"')
    else:
        _write_typed(parser, "".join(held), types, is_python_usual=is_python_usual)
    return result


def read_quoted(parser: ToolParser, reader: LiteralReader, quote: str) -> Reading[bool]:
    """A value in quotes that should have none. Returns whether it is whole without them."""
    pieces: list[str] = []
    try:
        yield from reader.string(quote, pieces.append)
    except Ended:
        parser.arguments("".join(pieces))
        raise
    written = "".join(pieces)
    value = to_json(from_json(written), parser.out.vocabulary) if is_json(written) else None
    parser.arguments(value or written)
    return value is not None


def to_json(text: str, vocabulary: Vocabulary) -> str | None:
    """The JSON of a whole value in JSON's or Python's spelling. None if the text is neither."""
    if is_json(text):
        return text.strip()
    scanner = _WholeLiteral(Output(vocabulary))
    scanner.feed(text)
    scanner.finish(cut_off=False)
    return None if scanner.out.malformed else scanner.json


class _WholeLiteral(Scanner):
    json: str | None = None

    def parse(self) -> Reading[None]:
        pieces: list[str] = []
        yield from LiteralReader(self).value(pieces.append)
        if (yield from self.is_at_end()):
            self.json = "".join(pieces)


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


def _unquoted(string: str) -> str:
    """Half of a surrogate pair stays an escape."""
    return str(from_json(string)) if is_json(string) else string[1:-1]


def _word_as_json(text: str) -> str | None:
    """A number or a constant. Digits after a zero may be a code, which needs that zero."""
    if is_json(word := PYTHON_WORDS.get(text, text)):
        return word
    if _PADDED.match(text):
        return None
    with suppress(ValueError):
        return str(int(text))
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return repr(number)
    return None


def _as_json(parser: ToolParser, text: str, *, may_be_text: bool) -> str | None:
    """A text such as `+41` or `(1)` is another value only where it has to be."""
    word = text.strip()
    if may_be_text and not (word in PYTHON_WORDS or word.startswith(("[", "{")) or is_json(word)):
        return None
    if word.isascii() and word.isdigit():
        return word.lstrip("0") or "0"
    return to_json(text, parser.out.vocabulary)


def _write_typed(
    parser: ToolParser, text: str, types: Collection[str], *, is_python_usual: bool
) -> None:
    """Text that should have been another type and is not arrives as a string."""
    may_be_text, out = not types or "string" in types, parser.out
    if (value := _as_json(parser, text, may_be_text=may_be_text)) is not None:
        kinds = {_TYPES_BY_START[value[0]], *["integer"] * value.lstrip("-").isdigit()}
        if not may_be_text or (value[0] != '"' and (not types or not kinds.isdisjoint(types))):
            if not is_python_usual and value[0] in "[{" and not is_json(text):
                out.remark("tool_arguments")
                value = value if out.repairs else encode_basestring(text)
            parser.arguments(value)
            return
    if not may_be_text:
        out.remark("tool_arguments")
    parser.arguments(encode_basestring(text))


def _is_surely_text(start: str, types: Collection[str]) -> bool:
    if types and "string" not in types:
        return False
    if not (start := start.strip()) or any(word.startswith(start) for word in _WORDS):
        return False
    kind = _TYPES_BY_START.get(start[0])
    if kind not in ("object", "array", "number"):
        return True
    return bool(types) and kind not in types and not (kind == "number" and "integer" in types)
