"""Reads tags that are misspelt, missing, quoted in a value, or of another format."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from string import punctuation
from typing import Literal, NamedTuple

from tokenway.parsers.arguments import WRAPPERS
from tokenway.parsers.declarations import CallFormat, leading_space, tags
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.output import Write
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.tokens.vocabulary import Vocabulary

_CALL_WORDS = ("toolcall", "function", "invoke")
_ARGUMENT_WORDS = ("parameter", "param", "argument", "arg", "argvalue", "value")
_OF_CALLS = re.compile(r"call|invoke|func|tool")
_NOT_OF_CALLS = re.compile(r"example|response|result|output")
_CLOSES = re.compile(r"[<\[|]/|end|close", re.IGNORECASE)
_NAMED = re.compile(
    r"""(.+?)(?:\s+(?:name|key))?\s*[=\s]\s*(?:"([^"]+)"|'([^']+)'|([^\s"'>]+?))"""
    r"""(?:\s+(?:string|type|id)="[^"]*")?\s*(/?)>"""
)
_LIKENESS = 0.75

_WORD = re.compile(r"\w+")
_BETWEEN_WORDS = (*punctuation, " ")
_MOST_MARKS = 3

_BEFORE_A_MENTION = " \t`'\"("


def _letters(text: str, vocabulary: Vocabulary) -> str:
    """Without a control token that all of a format's tags share, as long as a word is left."""
    # One that ends in a letter may be the first half of a word.
    words = vocabulary.control_pattern.sub(lambda one: one[0] * one[0][-1].isalpha(), text).lower()
    return re.sub(r"[^a-z]", "", words) or re.sub(r"[^a-z]", "", text.lower())


def _is_like(text: str, others: Iterable[str], vocabulary: Vocabulary) -> bool:
    words = [_letters(other, vocabulary) for other in others]
    return bool(get_close_matches(_letters(text, vocabulary), words, 1, _LIKENESS))


def is_of_calls(text: str, vocabulary: Vocabulary, own: Iterable[str] = ()) -> bool:
    if _NOT_OF_CALLS.search(letters := _letters(text, vocabulary)):
        return False
    return bool(_OF_CALLS.search(letters)) or _is_like(text, (*_CALL_WORDS, *own), vocabulary)


def read_tag(parser: JsonToolParser) -> Reading[str]:
    """A control token, or a short text in brackets. One that only spells a token is no tag."""
    vocabulary, first = parser.out.vocabulary, (yield from parser.peek())
    opening = vocabulary.from_symbols(parser.consume(1))
    if opening == first and first not in "<[":
        raise Malformed
    own = [vocabulary.to_symbols(tag) for tag in parser.call_ends]
    # Some formats frame a word in two tokens.
    last = [vocabulary.from_symbols(tag[-1]) for tag in own if tag[0] == first and tag[1:]]
    ends = [end for end in last if parser.is_control(end)]
    if opening != first and opening[-1] in ">]" and not ends:
        return opening
    ends.append("]" if first == "[" else ">")
    rest, end = yield from parser.read_name(*ends, *"\n{(")
    has_next_tag = "<" in rest[1:]
    if end not in ends or has_next_tag or parser.is_control(first + rest + end * (len(end) == 1)):
        raise Malformed
    return opening + vocabulary.from_symbols(rest) + end


def read_wrapper(parser: JsonToolParser) -> Reading[str]:
    """A tag that stands around calls, and holds no name."""
    tag = yield from read_tag(parser)
    is_like = "=" not in tag and is_of_calls(tag, parser.out.vocabulary, parser.call_ends)
    if not (tag in parser.call_ends or is_like):
        raise Malformed
    return tag


def read_closer(parser: JsonToolParser) -> Reading[str]:
    if tag := (yield from parser.skip(*parser.closers)):
        return tag
    if not _CLOSES.search(tag := (yield from read_wrapper(parser))):
        raise Malformed
    return tag


def skip_closers(parser: JsonToolParser, *others: str) -> Reading[bool]:
    """Skips whatever closes a call, and the `others`. Returns whether there was a tag."""
    has_tag = False
    while True:
        if (yield from parser.optional(read_closer(parser))):
            has_tag = True
        elif not (others and (yield from parser.skip(*others))):
            return has_tag


def _named(tag: str) -> tuple[str, str, bool]:
    """The kind of a tag, the name in it, and whether it closes itself."""
    if not (found := _NAMED.fullmatch(tag)):
        raise Malformed
    return found[1], found[2] or found[3] or found[4], bool(found[5])


def read_head(parser: JsonToolParser) -> Reading[tuple[str, bool]]:
    """The tool that a tag names, and whether the tag closes itself."""
    kind, name, is_closed = _named((yield from read_tag(parser)))
    if name not in parser.tools or not is_of_calls(kind, parser.out.vocabulary, parser.starts):
        raise Malformed
    return name, is_closed


def read_argument_tag(parser: JsonToolParser) -> Reading[tuple[str, str]]:
    """The key that a tag names, if the call awaits it, and the tag that would close it."""
    tag, call = (yield from read_tag(parser)), parser.call
    if call.awaits(key := tag[1:-1]) or (key in WRAPPERS and not call.keys):
        return key, f"</{key}>"
    kind, key, is_closed = _named(tag)
    if is_closed or not (
        call.awaits(key) and _is_like(kind, _ARGUMENT_WORDS, parser.out.vocabulary)
    ):
        raise Malformed
    return key, f"</{kind[1:]}>"


def _closes_argument(tag: str, key: str, vocabulary: Vocabulary) -> bool:
    return tag == f"</{key}>" or _is_like(tag, _ARGUMENT_WORDS, vocabulary)


class GarbledKey:
    """Reads the tag before a value when it has the format's words, but not all of its punctuation.

    <parameter name="seats>    <parameter name=seats">    <arg_key>seats<arg_value>
    """

    def __init__(self, form: CallFormat) -> None:
        self._before, _, after = form.argument.partition("{value}")[0].partition("{key}")
        self._last_tag = "".join(tags(after.rpartition("}")[2])[-1:]).lstrip("\"'")
        self._words = set(_WORD.findall(" ".join((after, *form.types.values()))))

    def read(self, parser: JsonToolParser) -> Reading[str]:
        """Up to the end of the key, which must be one that the call awaits."""
        spelled = parser.out.vocabulary.to_symbols(self._before)
        letters = [letter for letter in spelled if letter.strip() and letter not in punctuation]
        awaited = parser.call.declared - parser.call.keys
        if not (letters and awaited and self._last_tag and parser.out.may_drift):
            raise Malformed
        yield from parser.peek()
        for letter in letters:
            yield from _skip_marks(parser)
            if (yield from parser.read_character()) != letter:
                raise Malformed
        yield from _skip_marks(parser)
        key = yield from parser.expect(*sorted(awaited))
        if _WORD.match((yield from parser.ahead(parser.read_character())) or ""):
            raise Malformed
        return key

    def read_rest(self, parser: JsonToolParser) -> Reading[None]:
        """Up to the value. A word that is not the format's may be the start of that value."""
        text, end = yield from parser.read_name(self._last_tag, "</")
        words = _WORD.findall(parser.out.vocabulary.from_symbols(text))
        if end != self._last_tag or not self._words.issuperset(words):
            raise Malformed


def _skip_marks(parser: JsonToolParser) -> Reading[None]:
    for _ in range(_MOST_MARKS):
        yield from parser.accept(*_BETWEEN_WORDS)


class ValueMarkup(NamedTuple):
    key: str
    end: str
    """The closing tag, with the whitespace that the format puts before it."""
    is_unmistakable: bool
    """Whether no text could pass for that tag."""
    is_laid_out: bool
    """Whether the value started with the whitespace that the format asks for."""
    start: str
    """How the next argument starts."""
    read_next_key: Callable[[], Reading[str]]
    has_siblings: bool
    """Whether the key that comes next may be that of an element or a member, not an argument."""
    has_parents: bool
    """Whether the same tag may come again, to close what holds the value."""


class ValueText:
    """Finds the end of a value between tags, which may quote such tags, or lack its closing one.

    A tag in a value is markup only if what follows it makes sense as markup too.
    """

    def __init__(self, parser: JsonToolParser, markup: ValueMarkup, write: Write) -> None:
        self._parser, self._markup, self._write = parser, markup, write
        self._space, self._tag = leading_space(markup.end), markup.end.lstrip()
        self._last = self._last_visible = "\n"
        self._inner_arguments = 0
        """How many the value has opened and not closed."""
        self._quotes_a_call = False
        self._open_keys: list[str] = []
        """Of the tags in the value that may well have been meant to start an argument."""

    def read(self) -> Reading[bool]:
        """Returns whether the format's own closing tag comes next."""
        is_closed = yield from self._read()
        if not (self._quotes_a_call or self._markup.has_parents):
            self._parser.call.values.swallowed.update(self._open_keys)
        return is_closed

    def _read(self) -> Reading[bool]:
        parser = self._parser
        gaps = [*dict.fromkeys(filter(None, (self._space, "\n")))]
        tags = (self._tag, "</", self._markup.start, *parser.call_ends)
        markers = [gap + tag for tag in tags for gap in ("", *gaps)]
        while True:
            marker = yield from parser.until(*markers, into=self._add, consume=False)
            parser.unclaimed.clear()
            gap = (yield from parser.accept(*gaps)) or ""
            if (yield from parser.look(self._tag)):
                if (yield from parser.ahead(self._is_closed(gap))):
                    self._add(gap * (gap != self._space))
                    return True
                self._inner_arguments = max(0, self._inner_arguments - 1)
                del self._open_keys[-1:]
            elif (yield from self._is_closed_otherwise(gap, marker.lstrip())):
                parser.slip("tool_call")
                return False
            elif marker.lstrip() == self._markup.start:
                key = yield from self._key_ahead(is_own=True)
                # Where keys are tag names, any HTML in a text looks like an argument.
                if self._markup.start == "<" and key not in parser.call.declared:
                    key = None
                if key and (key in parser.call.place.required or not self._is_mention(gap)):
                    self._open_keys.append(key)
            parser.rewind()
            yield from parser.accept(marker)
            self._add(parser.give_back())

    def _add(self, text: str) -> None:
        self._last = text[-1:] or self._last
        self._last_visible = text.rstrip(" \t")[-1:] or self._last_visible
        self._write(text)

    def _is_mention(self, gap: str) -> bool:
        return not gap and self._last in _BEFORE_A_MENTION and self._last_visible not in "\n>"

    def _is_closed(self, gap: str) -> Reading[bool]:
        parser, markup = self._parser, self._markup
        yield from parser.expect(self._tag)
        if markup.is_unmistakable:
            return True
        while markup.has_parents and (yield from parser.skip(self._tag)):
            pass
        is_in_place = not (self._space and markup.is_laid_out and gap != self._space)
        if (key := (yield from self._key_ahead())) is not None:
            return (is_in_place and not self._inner_arguments) or self._is_next_argument(key)
        is_quoted = self._quotes_a_call and self._inner_arguments > 0
        # An argument whose tag cannot be read must break the call, and not vanish into this value.
        awaited = sorted(markup.start + key for key in parser.call.declared - parser.call.keys)
        if is_in_place and not is_quoted and (yield from parser.look(*awaited)):
            return True
        match (yield from parser.ahead(self._after_closers())):
            case "end":
                return True
            case "call":
                return not is_quoted
            case "text":
                return is_in_place and not is_quoted
        return parser.cut_off and is_in_place and not is_quoted

    def _is_closed_otherwise(self, gap: str, tag: str) -> Reading[bool]:
        """Whether the closing tag is missing here, or is misspelt, in which case it is consumed."""
        parser, start = self._parser, len(self._parser.unclaimed)
        if self._is_mention(gap):
            return False
        if (yield from self._is_over(has_closer=False)):
            return True
        if tag in parser.starts:
            self._quotes_a_call = True
        elif tag == self._markup.start:
            self._inner_arguments += 1
        elif (yield from parser.optional(self._misspelt_closer())):
            return True
        parser.rewind(start)
        return False

    def _misspelt_closer(self) -> Reading[bool]:
        parser = self._parser
        tag = yield from read_tag(parser)
        is_over = yield from self._is_over(has_closer=True)
        return is_over and _closes_argument(tag, self._markup.key, parser.out.vocabulary)

    def _is_over(self, *, has_closer: bool) -> Reading[bool]:
        """Whether another argument comes next, or the end of the call."""
        parser = self._parser
        if (key := (yield from self._key_ahead(is_own=not has_closer))) is not None:
            return self._is_next_argument(key)
        is_in_order = has_closer or (yield from parser.look(*parser.closers[:1]))
        after = yield from parser.ahead(self._after_closers(needs_one=not has_closer))
        return after == "end" or (after == "call" and bool(is_in_order) and not self._quotes_a_call)

    def _is_next_argument(self, key: str) -> bool:
        is_next = self._markup.has_siblings or self._parser.call.awaits(key)
        return is_next and not self._quotes_a_call

    def _key_ahead(self, *, is_own: bool = False) -> Reading[str | None]:
        parser = self._parser
        if (key := (yield from parser.ahead(self._markup.read_next_key()))) is not None or is_own:
            return key
        found = yield from parser.ahead(read_argument_tag(parser))
        return found and found[0]

    def _after_closers(self, *, needs_one: bool = False) -> Reading[Literal["end", "call", "text"]]:
        """What follows the tags that close the call."""
        parser = self._parser
        has_closer = yield from skip_closers(parser)
        if has_closer or not needs_one:
            if (yield from parser.is_at_end()) and not parser.cut_off:
                return "end"
            if (yield from parser.look(*parser.starts)):
                return "call"
        if not has_closer:
            raise Malformed
        return "text"
