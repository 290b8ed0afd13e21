"""Finds the end of a value between tags, which may quote such tags, or lack its closing one.

A tag in a value is markup only if what follows it makes sense as markup too.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tokenway.parsers.drift.tags import closes_argument, read_argument_tag, read_tag, skip_closers
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.markup import leading_space
from tokenway.parsers.scanner import Malformed, Reading, Sink

_BEFORE_A_MENTION = " \t`'\"("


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
    def __init__(self, parser: JsonToolParser, markup: ValueMarkup, write: Sink) -> None:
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
        return is_over and closes_argument(tag, self._markup.key, parser.out.vocabulary)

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
