"""Guesses the declaration of a template's calls, from where the probes' names and values stand.

What stands between two calls, or between two arguments, closes one, separates them and opens the
next. The text before the first and after the last shows where that can be cut.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tokenway.core.conversation import Json
from tokenway.formats.inference.arguments import argument_guesses
from tokenway.formats.inference.repeats import repeats
from tokenway.formats.read_back import Reasoning, answer_text
from tokenway.formats.turns import CONTENT, IDS, NAME, NUMBERS, Turn, Turns
from tokenway.parsers.declarations import PLACEHOLDER
from tokenway.parsers.markup import leading_space
from tokenway.parsers.shapes.json_arguments import find_call_object

_ALONE = r"(?<![\d.]){}(?!\d)"
_MOST_GUESSES = 24


def guesses(turns: Turns, reasoning: Reasoning) -> Iterator[Json]:
    """The fields of declarations, the likeliest first."""
    return islice(_guesses(turns, reasoning), _MOST_GUESSES)


def lead(turns: Turns, reasoning: Reasoning) -> str:
    text = answer_text(turns, turns.answer_and_call, reasoning)
    return leading_space(text.removeprefix(CONTENT))


def _guesses(turns: Turns, reasoning: Reasoning) -> Iterator[Json]:
    def text_of(turn: Turn | None) -> str:
        text = answer_text(turns, turn, reasoning).replace(NAME, "{name}")
        return re.sub("|".join(IDS), "{id}", text)

    one, two = _with_indexes(text_of(turns.call), text_of(turns.two_calls))
    if (json_text := _json_arguments(one)) == one:  # The message's header has the name.
        yield {"shape": "name-then-json", "call": "{arguments}", "parallel": bool(two)}
    if "{name}" not in one:
        return
    if json_text:
        ways: Iterator[tuple[str, Json]] = iter([(json_text, {})])
    else:
        others = map(text_of, (turns.word_call, turns.typed_call, turns.awkward_call))
        ways = argument_guesses(turns.pieces, one, *others)
    for arguments, fields in ways:
        patterns = (text.replace(arguments, "{arguments}") for text in (one, two))
        for block in _blocks(turns, *patterns):
            yield {"shape": _json_shape(block), "lead": lead(turns, reasoning), **block, **fields}


def _with_indexes(one: str, two: str) -> tuple[str, str]:
    """A digit is an index if the next one stands only in a turn of two calls."""
    digits, more_digits = (set(re.findall(_ALONE.format(r"\d"), text)) for text in (one, two))
    for first, second in ("01", "12"):
        if first in digits and second in more_digits - digits:
            index = re.compile(_ALONE.format(f"[{first}{second}]"))
            return index.sub("{index}", one), index.sub("{index}", two)
    return one, two


def _json_arguments(text: str) -> str | None:
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            if value == NUMBERS:
                return text[brace.start() : end]
    return None


def _json_shape(block: Json) -> str:
    if not find_call_object(block["call"]):
        return "name-then-json"
    is_array = block["block"].partition("{calls}")[0].rstrip().endswith("[")
    return "json-array" if is_array else "json-object"


def _blocks(turns: Turns, one: str, two: str) -> Iterator[Json]:
    """`one` and `two` are patterns of that many calls."""
    slots = list(PLACEHOLDER.finditer(one))
    start, end = slots[0].start(), slots[-1].end()
    if found := find_call_object(one):
        start, end = min(start, found[0]), max(end, found[1])
    before, body, after = one[:start], one[start:end], one[end:]
    if two.count(body) != 2:
        if found and before.rstrip().endswith("["):
            yield {"block": f"{before}{{calls}}{after}", "call": body, "parallel": False}
        yield {"block": "{calls}", "call": one, "parallel": False}
        return
    _, between, last = two.split(body)
    # Some templates close their block only after several calls.
    after = last if last.startswith(after) else after
    for closing, separator, opening in repeats(turns.pieces, before, between, after):
        yield {
            "block": f"{before.removesuffix(opening)}{{calls}}{after.removeprefix(closing)}",
            "call": opening + body + closing,
            "separator": separator,
        }
