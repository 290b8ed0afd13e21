"""Guesses a template's declarations, from where the probes' texts, names and values stand."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import commonprefix

from tokenway.core.conversation import Json
from tokenway.formats.turns import (
    AWKWARD,
    CONTENT,
    IDS,
    NAME,
    NUMBERS,
    THOUGHT,
    THOUGHT_TAG,
    Pieces,
    Reasoning,
    Turn,
    Turns,
    answer_text,
)
from tokenway.parsers.declarations import PLACEHOLDER, leading_space, tags
from tokenway.parsers.shapes import find_call_object

_CLOSINGS = [
    (r"^([<\[◁])", r"\1/"),
    (r"^(<[|｜])", r"\1/"),
    (r"start|begin", "end"),
    (r"START|BEGIN", "END"),
    (r"open", "close"),
    (r"^<([|｜])(.*)>$", r"<\2\1>"),
]
"""The ways in which a closing tag is made of an opening one."""
_PLAIN = {"answer": "{content}", "ending": ""}

_ALONE = r"(?<![\d.]){}(?!\d)"
_MOST_GUESSES = 24

_NUMBERS = re.compile(r"(.*?)first_key(.*?)7101(.*?)second_key\2(?:7202)(.*)", re.DOTALL)
_QUOTES = ("'", '"')


def reasoning_guesses(turns: Turns) -> Iterator[Json]:
    """The fields of declarations, the likeliest first."""
    if turns.answer is None:
        return
    if turns.thought:
        yield from _messages(turns, turns.thought, turns.answer)
        thoughts = _written_thoughts(turns, turns.thought)
    else:
        thoughts = _mentioned_thoughts(turns)
    for thought in thoughts:
        yield {"thought": thought, **_answer(turns, turns.answer, thought)}
    if not turns.thought and (fields := _answer(turns, turns.answer, "")) != _PLAIN:
        yield fields


def _messages(turns: Turns, turn: Turn, answer: Turn) -> Iterator[Json]:
    """A turn is a run of messages if the end of the prompt comes again after the thought."""
    header, _, rest = turn.output.partition(THOUGHT)
    start = turns.pieces.from_last_tag(turn.before)
    if not (header.strip() and start and start in rest):
        return
    answer_header, _, ending = answer.output.partition(CONTENT)
    fields = {
        "thought": header + "{reasoning}",
        "answer": answer_header + "{content}",
        "separator": rest.partition(start)[0] + start,
        "ending": ending,
    }
    last_message = turns.call.output.rpartition(fields["separator"])[2] if turns.call else ""
    pieces = turns.pieces.split(last_message)
    ends = [place + 1 for place, piece in enumerate(pieces) if turns.pieces.is_tag(piece)]
    # A call's header ends in the tag that ends an answer's, or else in its first.
    last_tag = turns.pieces.from_last_tag(answer_header).strip()
    for end in [end for end in ends if pieces[end - 1] == last_tag][:1] or ends[:1]:
        if (call := "".join(pieces[:end])) != answer_header.rstrip():
            yield fields | {"call": call.replace(NAME, "{name}") + "{calls}"}
    yield fields


def _opening(turns: Turns, turn: Turn) -> str:
    written = turn.output.partition(THOUGHT)[0]
    if written.strip():
        return written
    pieces, text = turns.pieces, turn.before + written
    if turns.answer and turns.answer.before == text and turns.answer.output.startswith(CONTENT):
        return ""  # An answer starts in the same place, so nothing there opens a thought.
    # The prompt has opened the thought: with its last tag, or with all that the switch changes.
    last = pieces.from_last_tag(text)
    common = pieces.common_start(text, turns.prompt(thinking=False) or text)
    changed = text[len(common) :]
    if len(changed) > len(last) and changed[0].isalnum():
        return pieces.from_last_tag(common) + changed
    return last


def _written_thoughts(turns: Turns, turn: Turn) -> Iterator[str]:
    """What follows a thought closes it and may open what comes next, so each cut is a guess."""
    opening, after = _opening(turns, turn), turn.output.partition(THOUGHT)[2]
    after = re.split(f"{CONTENT}|{NAME}", after)[0]
    answer_end = turns.answer.output.partition(CONTENT)[2] if turns.answer else ""
    cuts = [cut for cut, is_clean in turns.pieces.cuts(after).items() if is_clean]
    closings = [after[:cut] + leading_space(after[cut:]) for cut in cuts if after[:cut].strip()]
    # An answer with nothing after it seldom has a tag before it.
    is_all_closing = turn is turns.thought_and_answer and not answer_end.strip()
    for closing in dict.fromkeys(closings[::-1] if is_all_closing else closings):
        yield f"{opening}{{reasoning}}{closing}"


def _mentioned_thoughts(turns: Turns) -> Iterator[str]:
    """For a template that drops past thoughts: pairs of tags of which it writes or removes one."""
    prompts = turns.prompt(thinking=True) + turns.prompt(thinking=False)
    mentioned = dict.fromkeys(THOUGHT_TAG.findall(prompts + turns.template.source))
    known = mentioned | dict.fromkeys(filter(THOUGHT_TAG.fullmatch, turns.vocabulary.controls))
    for opening in known:
        for pattern, replacement in _CLOSINGS:
            closing = re.sub(pattern, replacement, opening, count=1)
            is_mentioned = opening in mentioned or closing in mentioned
            if closing != opening and closing in known and is_mentioned:
                yield f"{opening}{{reasoning}}{closing}"
    opened = re.search(r"<([\w:]+)>\s*\Z", turns.prompt(thinking=True))
    if opened and THOUGHT_TAG.match(opened[0]):
        yield f"{opened[0]}{{reasoning}}</{opened[1]}>"


def _answer(turns: Turns, turn: Turn, thought: str) -> Json:
    before, _, after = (turns.thought_and_answer or turn).output.partition(CONTENT)
    closing = thought.partition("{reasoning}")[2]
    if closing.strip() and closing.strip() in before:
        before = before.partition(closing if closing in before else closing.strip())[2]
    # What ends a turn of calls too is no part of the answer's own tags.
    call = turns.call.output if turns.call else ""
    common = commonprefix([tags(after)[::-1], tags(call)[::-1]])
    ending = after[after.rindex(common[-1]) :] if common else ""
    answer = f"{before}{{content}}{after.removesuffix(ending)}"
    return {"answer": answer.strip(" "), "ending": ending}


def call_guesses(turns: Turns, reasoning: Reasoning) -> Iterator[Json]:
    """The fields of declarations, the likeliest first.

    What stands between two calls, or between two arguments, closes one, separates them and opens
    the next. The text before the first and after the last shows where that can be cut.
    """
    return islice(_call_guesses(turns, reasoning), _MOST_GUESSES)


def _lead(turns: Turns, reasoning: Reasoning) -> str:
    text = answer_text(turns, turns.answer_and_call, reasoning)
    return leading_space(text.removeprefix(CONTENT))


def _call_guesses(turns: Turns, reasoning: Reasoning) -> Iterator[Json]:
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
        ways = _argument_guesses(turns.pieces, one, *others)
    for arguments, fields in ways:
        patterns = (text.replace(arguments, "{arguments}") for text in (one, two))
        for block in _blocks(turns, *patterns):
            yield {"shape": _json_shape(block), "lead": _lead(turns, reasoning), **block, **fields}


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
    for closing, separator, opening in _repeats(turns.pieces, before, between, after):
        yield {
            "block": f"{before.removesuffix(opening)}{{calls}}{after.removeprefix(closing)}",
            "call": opening + body + closing,
            "separator": separator,
        }


def _argument_guesses(
    pieces: Pieces, numbers: str, word: str, typed: str, awkward: str
) -> Iterator[tuple[str, Json]]:
    """From the texts of those probe calls: the arguments' part of the first, and the fields.

    Numbers show the markup, as nothing quotes or escapes them. Other values then show what differs.
    """
    if not (found := _NUMBERS.fullmatch(numbers)):
        return
    before, middle, between, after = found.groups()
    between, after = between.replace("first_key", "{key}"), after.replace("second_key", "{key}")
    for closing, separator, opening in _repeats(pieces, before, between, after):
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


def _repeats(pieces: Pieces, before: str, between: str, after: str) -> list[tuple[str, str, str]]:
    """The ways to cut `between` into a closing, a separator and an opening, the likeliest first.

    `before` precedes the first item, and `after` follows the second.
    """
    cuts = pieces.cuts(between)
    ends = [cut for cut in cuts if after.startswith(between[:cut])]
    starts = [cut for cut in cuts if before.endswith(between[cut:])]

    def badness(span: tuple[int, int]) -> tuple[int, int, int]:
        end, start = span
        inside_markup = (not cuts[end]) + (not cuts[start])
        # White space goes to the separator, and all else to the items if it can.
        return inside_markup, len(between[end:start].strip()), end - start

    spans = sorted(((end, start) for end in ends for start in starts if end <= start), key=badness)
    return [(between[:end], between[end:start], between[start:]) for end, start in spans[:4]]
