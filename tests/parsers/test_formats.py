"""What holds for every declared format."""

import json
import random
import re
import sys
import tracemalloc
from itertools import count

import pytest

from tests.support import models
from tests.support.formats import CALLS, SAMPLES, THOUGHT, TOOLS, model_of
from tests.support.parsing import parse
from tests.support.requests import tool
from tests.support.walks import start
from tokenway.core.events import fold

pytestmark = pytest.mark.parametrize("name", SAMPLES)


def values(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_the_literal_output_is_read(name):
    sample = SAMPLES[name]
    reply = parse(model_of(name), sample.output, tools=TOOLS)
    thought = None if sample.reasoning_parser == "none" else THOUGHT
    assert (reply.reasoning, reply.content, values(reply)) == (thought, sample.content, CALLS)
    assert (reply.finish_reason, reply.malformed) == ("tool_calls", [])


def test_a_marker_in_ordinary_tokens_is_part_of_a_value(name):
    model, sample = model_of(name), SAMPLES[name]
    typed = sample.controls.replace('<|"|>', "")  # Its quote would need JSON's escape.
    before, after = sample.output.split("Bern")
    reply = parse(model, before, models.spell_out(model, typed), after, tools=TOOLS)
    assert (values(reply)[0][1]["to"], reply.malformed) == (typed, [])


@pytest.mark.mostly_slow
def test_a_call_that_is_cut_off_is_never_completed(name):
    model = model_of(name)
    ids = models.encode(model, SAMPLES[name].output)
    for length in range(len(ids)):
        reply = parse(model, ids[:length], cut_off=True, tools=TOOLS)
        assert reply.finish_reason == "length"
        for made, expected in zip(reply.tool_calls, CALLS, strict=False):
            try:
                assert (made.name, json.loads(made.arguments)) == expected
            except ValueError:
                assert (made.name, made) == (expected[0], reply.tool_calls[-1])


def read(model, pieces, *, cut_off):
    reader, _ = start(model, tools=TOOLS)
    for piece in pieces:
        reader.parser.feed(piece)
    reader.parser.finish(cut_off=cut_off)
    answer = fold(reader.out.take())
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    return answer.reasoning, answer.content, calls, reader.out.malformed


def damaged(text, chance):
    """With some parts left out, repeated or moved."""
    parts = re.findall(r"\w+|.", text, re.DOTALL)
    for _ in range(chance.randrange(4)):
        place, other = chance.randrange(len(parts)), chance.randrange(len(parts))
        parts[place : place + chance.randrange(4)] = parts[other : other + chance.randrange(1, 6)]
    return parts[: chance.choice([None, chance.randrange(len(parts)) + 1])]


@pytest.mark.mostly_slow
def test_any_chunking_of_a_damaged_output_gives_one_reply(name):
    model, chance = model_of(name), random.Random(12)
    for _ in range(120):
        text = "".join(damaged(model.vocabulary.to_symbols(SAMPLES[name].output), chance))
        cuts = sorted(chance.choices(range(len(text)), k=5))
        pieces = [text[left:right] for left, right in zip([0, *cuts], [*cuts, None], strict=True)]
        cut_off = chance.random() < 0.5
        whole = read(model, [text], cut_off=cut_off)
        assert read(model, text, cut_off=cut_off) == whole, ascii(text)
        assert read(model, pieces, cut_off=cut_off) == whole, ascii(text)


@pytest.mark.mostly_slow
def test_no_text_is_lost_in_a_damaged_output(name):
    model, chance = model_of(name), random.Random(7)
    witness = " zq" * 100  # Too long to pass for a name or a key, which are markup.
    for _ in range(120):
        parts = damaged(model.vocabulary.to_symbols(SAMPLES[name].output), chance)
        parts.insert(chance.randrange(len(parts) + 1), witness)
        reply = read(model, "".join(parts), cut_off=chance.random() < 0.5)
        assert json.dumps(reply, ensure_ascii=False).encode().count(b"zq") >= 99, ascii(parts)


def work(reader, ids):
    """The calls that it takes to read the ids, and the most memory, which shows any copy."""
    calls = count()
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        for id in ids:
            reader.feed(id)
            reader.out.take()
        return next(calls), tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("word", ["Bern", "Thun"], ids=["a string", "a string in a list"])
def test_a_token_late_in_a_long_argument_costs_what_an_early_one_does(name, word):
    model = model_of(name)
    reader, _ = start(model, tools=TOOLS)
    stretch = models.encode(model, "if a < b: x[0] </p ")

    def cost_after(ids):
        for id in ids:
            reader.feed(id)
            reader.out.take()
        # The least of three, since lists grow in steps and the collector runs when it likes.
        return map(min, zip(*(work(reader, stretch) for _ in range(3)), strict=True))

    early_calls, early_bytes = cost_after(models.encode(model, SAMPLES[name].output.split(word)[0]))
    late_calls, late_bytes = cost_after(stretch * (16_384 // len(stretch)))
    assert late_calls <= early_calls
    assert late_bytes <= early_bytes + 2000


def test_a_string_streams_before_its_call_ends(name):
    model = model_of(name)
    reader, _ = start(model, tools=TOOLS)
    for id in models.encode(model, SAMPLES[name].output.split("Bern")[0] + "Bern Wankdorf"):
        reader.feed(id)
    assert fold(reader.out.take()).tool_calls[0].arguments.endswith('"Bern Wankdorf')


def test_a_name_may_hold_what_clients_put_in_names(name):
    for tool_name in ("mcp__files__read-2", "files.read", "a:b"):
        output = SAMPLES[name].output.replace("now", tool_name)
        reply = parse(model_of(name), output, tools=[TOOLS[0], tool(tool_name)])
        assert (values(reply), reply.malformed) == ([CALLS[0], (tool_name, {})], [])
