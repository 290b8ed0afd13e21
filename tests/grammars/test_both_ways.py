"""A valid value passes the grammar and is delivered. A random one is valid, or is caught."""

import json
from random import Random

import pytest

from tests.support import formats, models
from tests.support.requests import schema_format, tool
from tests.support.typed_values import TEXTS, random_object
from tests.support.walks import LIBRARIES, assert_valid_or_caught, deliver, walk
from tests.support.written_calls import booking
from tokenway.parsers.declared_calls import call_formats
from tokenway.parsers.declared_reasoning import reasoning_format


def strict_tools(schema):
    book = tool("book", strict=True)
    book["function"]["parameters"] = schema
    return {"tools": [book, tool("now")]}


def can_be_written(name, value):
    """A raw string cannot hold a token of the tag that closes it."""
    model = formats.model_of(name)
    form = call_formats(model.calls.value)[0]
    own = model.vocabulary.control_pattern.findall(form.argument + form.string)
    return not any(control in json.dumps(value, ensure_ascii=False) for control in own)


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("family", ["qwen", "harmony"])
def test_a_valid_answer_is_delivered_as_it_was_written(masks, family):
    lead = "<|channel|>final<|message|>" * (family == "harmony")
    for seed in range(40):
        schema, values = random_object(Random(f"{family} {seed}"))
        for value in values:
            text = json.dumps(value, ensure_ascii=False)
            outcome = deliver(masks, family, lead + text, **schema_format(schema))
            assert (outcome.answer.content, outcome.fault) == (text, None), (seed, schema)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("name", formats.SAMPLES)
def test_a_valid_call_is_delivered_in_every_format(masks, name):
    model = formats.model_of(name)
    texts = {f"text{n}": text for n, text in enumerate(TEXTS)}
    limited = {"properties": {key: {"type": "string", "maxLength": 30} for key in sorted(texts)}}
    cases = [(limited, [dict(sorted(texts.items()))])]
    cases += [random_object(Random(f"{name} {seed}")) for seed in range(6)]
    for schema, values in cases:
        for value in (value for value in values if can_be_written(name, value)):
            outcome = deliver(masks, model, booking(name, value), **strict_tools(schema))
            assert (list(outcome.finish.malformed), outcome.fault) == ([], None), (schema, value)
            assert json.loads(outcome.answer.tool_calls[0].arguments) == value, schema


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("name", formats.SAMPLES)
def test_an_answers_string_may_spell_every_control_token_of_the_format(masks, name):
    model = formats.model_of(name)
    sample = formats.SAMPLES[name]
    before = sample.output.partition(sample.content)[0] if sample.content else ""
    form = reasoning_format(model.reasoning.value)
    after = form.answer.partition("{content}")[2] + form.ending if form else ""
    text = json.dumps({"markup": sample.output}, ensure_ascii=False)
    fields = schema_format({"type": "object"}) | {"tools": formats.TOOLS}
    outcome = deliver(masks, model, before + text + after, **fields)
    assert (outcome.answer.content, outcome.answer.tool_calls, outcome.fault) == (text, [], None)


@pytest.mark.parametrize("masks", LIBRARIES)
def test_a_random_answer_is_valid_or_is_caught(masks):
    faults = []
    for seed in range(60):
        schema, _ = random_object(Random(seed))
        outcome = walk(masks, "llama", seed, **schema_format(schema))
        assert_valid_or_caught(outcome, outcome.answer.content, schema)
        faults.append(outcome.fault)
    assert 10 < faults.count(None) < len(faults)


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("family", [name for name in models.FAMILIES if name != "v4"])
def test_a_random_call_is_valid_or_is_caught(masks, family):
    named = {"type": "function", "function": {"name": "book"}}
    for seed in range(8):
        schema, _ = random_object(Random(f"{family} {seed}"))
        outcome = walk(masks, family, seed, **strict_tools(schema), tool_choice=named)
        (call,) = outcome.answer.tool_calls
        assert_valid_or_caught(outcome, call.arguments, schema)
