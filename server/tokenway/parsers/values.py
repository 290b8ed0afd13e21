"""Gives a type to a value that is written bare, by the tool's schema."""

from collections.abc import Callable, Collection
from json.encoder import encode_basestring

from pydantic_core import from_json

from tokenway.parsers.literals import PYTHON_WORDS, LiteralReader, is_json, to_json
from tokenway.parsers.scanner import Ended, Reading, Sink, T
from tokenway.parsers.tools import ToolParser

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


def read_bare(
    parser: ToolParser,
    read_text: Callable[[Sink], Reading[T]],
    types: Collection[str],
    *,
    is_python_usual: bool,
) -> Reading[T]:
    """A string streams; another value is checked once it is whole."""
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
