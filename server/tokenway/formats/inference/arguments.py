"""Guesses how arguments are written where they are not JSON.

Numbers show the markup, as nothing quotes or escapes them. Other values then show what differs.
"""

import re
from collections.abc import Iterator

from tokenway.core.conversation import Json
from tokenway.formats.inference.repeats import repeats
from tokenway.formats.pieces import Pieces
from tokenway.formats.turns import AWKWARD
from tokenway.parsers.declarations import PLACEHOLDER

_NUMBERS = re.compile(r"(.*?)first_key(.*?)7101(.*?)second_key\2(?:7202)(.*)", re.DOTALL)
_QUOTES = ("'", '"')


def argument_guesses(
    pieces: Pieces, numbers: str, word: str, typed: str, awkward: str
) -> Iterator[tuple[str, Json]]:
    """From the texts of those probe calls: the arguments' part of the first, and the fields."""
    if not (found := _NUMBERS.fullmatch(numbers)):
        return
    before, middle, between, after = found.groups()
    between, after = between.replace("first_key", "{key}"), after.replace("second_key", "{key}")
    for closing, separator, opening in repeats(pieces, before, between, after):
        tail = after.removeprefix(closing)
        arguments = numbers[len(before) - len(opening) : len(numbers) - len(tail)]
        if separator.strip() == "," and tail.lstrip().startswith(tuple(")]}")) and not opening:
            fields = _literal(pieces, middle, word, tail)
        else:
            fields = _tagged(pieces, opening, middle, closing, word)
            fields |= _values(fields, typed, awkward)
        yield arguments, fields | {"argument_separator": separator}


def _around_word(word: str) -> tuple[str, str]:
    """The text from the key to a string, and after that."""
    before, _, after = word.partition("text_key")[2].partition("probeword")
    return before, after.replace("text_key", "{key}")


def _literal(pieces: Pieces, middle: str, word: str, tail: str) -> Json:
    assignment = middle.rstrip("".join(_QUOTES))  # Some templates quote every value.
    before, after = _around_word(word)
    opening, closing = before.removeprefix(assignment), after.rpartition(tail.lstrip()[0])[0]
    fields = {"shape": "literal", "argument": f"{{key}}{assignment}{{value}}"}
    if opening and opening not in _QUOTES:
        fields["string"] = f"{opening}{{value}}{pieces.common_start(closing, opening) or closing}"
    return fields


def _tagged(pieces: Pieces, opening: str, middle: str, closing: str, word: str) -> Json:
    before, after = _around_word(word)
    fields: Json = {"shape": "tagged"}
    if before == middle + '"':
        fields["values"] = "json"
    elif before != middle and before.startswith(middle):
        fields["string"] = f"{before.removeprefix(middle)}{{value}}{after.partition(closing)[0]}"
    elif before != middle:
        start = pieces.common_start(before, middle)
        end = pieces.common_end(before[len(start) :], middle[len(start) :])
        text, number = (part[len(start) :].removesuffix(end) for part in (before, middle))
        fields["types"] = {"string": text, "number": number}
        middle = f"{start}{{type}}{end}"
    return fields | {"argument": f"{opening}{{key}}{middle}{{value}}{closing}"}


def _find(argument: str, key: str, text: str) -> re.Match[str] | None:
    """Where an argument starts. `key` is a regular expression."""
    slots = {"{key}": key, "{type}": "(?P<type>.*?)"}
    parts = PLACEHOLDER.split(argument.partition("{value}")[0])
    return re.search("".join(slots.get(part, re.escape(part)) for part in parts), text)


def _values(fields: Json, typed: str, awkward: str) -> Json:
    argument, more = fields["argument"], dict[str, object]()
    if "types" in fields:
        labels = {
            kind: found["type"]
            for kind in ("array", "boolean", "object")
            if (found := _find(argument, f"{kind}_key", typed))
        }
        is_one_label = {*labels.values()} == {fields["types"]["number"]}
        other = {"string": fields["types"]["string"], "other": fields["types"]["number"]}
        more["types"] = other if is_one_label else fields["types"] | labels
    if _find(argument, "inner_key", typed):
        item = _find(argument + "{value}", r"(?P<item>\w+)", typed.partition("array_key")[2])
        more |= {"shape": "nested-tags", "item": item["item"] if item else "item"}
    elif "'probeitem'" in typed:
        more["values"] = "python"
    # Some templates wrap only the strings that need it.
    if not fields.keys() & {"string", "values"} and (start := _find(argument, "text_key", awkward)):
        opening, found_text, after = awkward[start.end() :].partition(AWKWARD["text_key"])
        if opening and found_text:
            end = argument.partition("{value}")[2].replace("{key}", "text_key")
            more["string"] = f"{opening}{{value}}{after.partition(end)[0]}"
    return more
