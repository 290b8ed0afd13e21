"""Reads the tag before a value when it has the format's words, but not all of its punctuation.

<parameter name="seats>    <parameter name=seats">    <arg_key>seats<arg_value>
"""

import re
from string import punctuation

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.markup import tags
from tokenway.parsers.scanner import Malformed, Reading

_WORD = re.compile(r"\w+")
_BETWEEN_WORDS = (*punctuation, " ")
_MOST_MARKS = 3


class GarbledKey:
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
