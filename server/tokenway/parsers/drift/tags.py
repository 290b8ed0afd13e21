"""Recognises call markup that is misspelt, or belongs to another format."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from tokenway.parsers.drift.nesting import WRAPPERS
from tokenway.parsers.json_calls import JsonToolParser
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


def closes_argument(tag: str, key: str, vocabulary: Vocabulary) -> bool:
    return tag == f"</{key}>" or _is_like(tag, _ARGUMENT_WORDS, vocabulary)
