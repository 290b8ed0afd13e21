"""Calls that stray from their format, and text that only looks like a call, for every format."""

import json
import re

import pytest

from tests.parsers.test_formats import read, work
from tests.support import models
from tests.support.formats import CALLS, SAMPLES, TOOLS, model_of
from tests.support.parsing import parse, whole_calls
from tests.support.requests import tool
from tests.support.walks import start

BOOK = CALLS[0]
ARGUMENTS = json.dumps(BOOK[1])
PLAIN_TURNS = [name for name in SAMPLES if re.search(r"Booking\.\s*[<\[\]]", SAMPLES[name].output)]
PLAIN_TURNS = [name for name in PLAIN_TURNS if not re.match("cohere|inkling|kimi_k3|muse", name)]
"""Formats whose answer is bare text, so that anything can follow it."""
every_format = pytest.mark.parametrize("name", SAMPLES)
plain_turns = pytest.mark.parametrize("name", PLAIN_TURNS)


def split(name):
    """The thought, and the calls."""
    thought, _, calls = SAMPLES[name].output.partition("Booking.")
    return thought, calls.strip()


def reply_to(name, output, tools=TOOLS):
    """Checks that it is the same however the output arrives."""
    model = model_of(name)
    text = model.vocabulary.to_symbols(output)
    assert read(model, text, cut_off=False) == read(model, [text], cut_off=False)
    return parse(model, output, tools=tools)


OTHER_FORMATS = {
    "JSON in tags": f'<tool_call>\n{{"name": "book", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "a misspelt wrapper": f'<toolcall>{{"name": "book", "arguments": {ARGUMENTS}}}</toolcal>',
    "Python in tags": f"<tool_call>{ {'name': 'book', 'arguments': BOOK[1]}!r}</tool_call>",
    "a Python call": "<tool_call>book(to='Bern', seats=2, via=['Thun'])</tool_call>",
    "JSON after a name": f"<function=book>{ARGUMENTS}</function>",
    "tags": "<function=book><parameter=to>Bern</parameter><parameter=seats>2</parameter>"
    '<parameter=via>["Thun"]</parameter></function>',
    "attributes": '<invoke name="book">\n<parameter name="to">Bern</parameter>\n'
    '<parameter name="seats">2</parameter>\n<parameter name="via">["Thun"]</parameter>\n</invoke>',
    "nested arguments": '<tool_call>{"name": "book", "arguments": '
    f'{{"arguments": {ARGUMENTS}}}}}</tool_call>',
    "arguments beside the name": f'<tool_call>{{"name": "book", {ARGUMENTS[1:]}</tool_call>',
}


@plain_turns
@pytest.mark.parametrize("form", OTHER_FORMATS)
def test_a_call_in_another_format_is_delivered_and_flagged(name, form):
    reply = reply_to(name, f"{split(name)[0]}Booking.\n{OTHER_FORMATS[form]}")
    assert (reply.content.strip(), whole_calls(reply)) == ("Booking.", [BOOK])
    is_own = (name, form) == ("hermes", "JSON in tags")
    assert bool(reply.malformed) != is_own


@plain_turns
@pytest.mark.parametrize(
    "frame",
    [
        "Like so:\n```\n{}\n```",
        "Like so:\n```xml\n{}\n```\nSee?",
        "Write `{}` to book.",
        "So {} books.",
    ],
)
def test_an_example_is_text(name, frame):
    thought, own = split(name)
    for example in (own, *OTHER_FORMATS.values()):
        reply = reply_to(name, thought + frame.format(example))
        assert (reply.tool_calls, reply.finish_reason) == ([], "stop"), example
        assert "Bern" in reply.content


@plain_turns
def test_a_call_after_an_example_counts(name):
    thought, own = split(name)
    reply = reply_to(name, f"{thought}Like so:\n```\n{own.replace('Bern', 'Chur')}\n```\n{own}")
    assert whole_calls(reply) == CALLS
    assert "Chur" in reply.content


@every_format
def test_calls_on_one_line_are_read(name):
    assert whole_calls(reply_to(name, SAMPLES[name].output.replace("\n", ""))) == CALLS


CLOSER = re.compile(
    r"(?:\]<\]minimax\[>\[)?</[^<>]+>|<[^<>]*(?:end|END|suffix)[^<>]*>|<\|close\|>\w+<\|sep\|>"
    r"|<tool_call\|>"
)


def closers(name):
    """From the first argument on."""
    output = SAMPLES[name].output
    return [found.span() for found in CLOSER.finditer(output, output.index("Bern"))]


@every_format
def test_any_one_closing_tag_may_be_missing(name):
    output = SAMPLES[name].output
    for left, right in closers(name):
        reply = reply_to(
            name, (output[:left] + "§" + output[right:]).replace("\n§", "").replace("§", "")
        )
        assert whole_calls(reply) == CALLS, (left, output[left:right])


@pytest.mark.mostly_slow
@every_format
def test_no_damage_delivers_a_call_without_an_argument_that_it_had(name):
    """Each mark of the markup is left out in turn. Words stay, so every argument is still there."""
    model = model_of(name)
    marks = re.findall(r"\w+|.", model.vocabulary.to_symbols(SAMPLES[name].output), re.DOTALL)
    for place, mark in enumerate(marks):
        if mark.isalnum():
            continue
        damaged = model.vocabulary.from_symbols("".join(marks[:place] + marks[place + 1 :]))
        for called, arguments in whole_calls(parse(model, damaged, tools=TOOLS)):
            assert called != "book" or arguments.keys() == BOOK[1].keys(), damaged


@every_format
@pytest.mark.parametrize("value", ["a</", "a</b", "a<", "a</param", "<b>a</b>"])
def test_a_value_may_end_in_what_looks_like_a_tag(name, value):
    reply = reply_to(name, SAMPLES[name].output.replace("Bern", value))
    assert whole_calls(reply) == [("book", BOOK[1] | {"to": value}), CALLS[1]]
    assert not reply.malformed


@every_format
def test_flat_arguments_move_into_the_object_that_declares_them(name):
    trip = TOOLS[0]["function"]["parameters"]
    reply = reply_to(name, SAMPLES[name].output, [tool("book", trip=trip), TOOLS[1]])
    assert whole_calls(reply) == [("book", {"trip": BOOK[1]}), CALLS[1]]
    assert reply.malformed


@pytest.mark.parametrize(
    ("written", "schema", "arguments"),
    [
        ("{'on': True, 'to': None}", {"on": "boolean", "to": {}}, {"on": True, "to": None}),
        ('{"on": True,}', {"on": "boolean"}, {"on": True}),
        ('{"to": "a\nb"}', {"to": "string"}, {"to": "a\nb"}),
        ('{"input": {"to": "Bern"}}', {"to": "string"}, {"to": "Bern"}),
        ('{"input": "{\\"to\\": \\"Bern\\"}"}', {"to": "string"}, {"to": "Bern"}),
        ('{"input": {"to": "Bern"}}', {"input": "object"}, {"input": {"to": "Bern"}}),
        ('{"to": "Bern", "extra": 1}', {"to": "string"}, {"to": "Bern", "extra": 1}),
    ],
)
def test_json_arguments_are_read_as_they_were_meant(written, schema, arguments):
    output = f'<tool_call>\n{{"name": "f", "arguments": {written}}}\n</tool_call>'
    assert whole_calls(reply_to("hermes", output, [tool("f", **schema)])) == [("f", arguments)]


@plain_turns
@pytest.mark.parametrize(
    "answer",
    [
        "now",
        "now() gives the time.",
        "[book](https://example.com)",
        '{"name": "Ada", "arguments": {}}',
        "<function=unknown></function>",
        "<function=book><parameter=to>Bern</parameter></function>",
        "<table><tr><td>book</td></tr></table>",
    ],
)
def test_what_is_no_whole_call_of_a_known_tool_is_text(name, answer):
    if name in ("qwen3_coder", "seed_oss", "minicpm5") and answer.startswith("<function"):
        answer = answer.replace("function=", "invoke=").replace("/function", "/invoke")
    reply = reply_to(name, split(name)[0] + answer)
    assert (reply.content, reply.tool_calls) == (answer, [])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("stretch", ["<function=book><parameter=to>", '[{"name": "book", ', "<a> "])
def test_text_that_keeps_looking_like_a_call_costs_the_same_late_as_early(stretch):
    model = model_of("hermes")
    ids = models.encode(model, f"\n{stretch}")

    def cost(repeats):
        reader, _ = start(model, tools=TOOLS)
        return work(reader, ids * repeats)[0] / repeats

    assert cost(400) < 1.5 * cost(100)
