"""A model that passes over an optional parameter can still write it, once."""

import json
from itertools import permutations

import pytest

from tests.support import formats, models
from tests.support.requests import hermes, tool
from tests.support.walks import (
    LIBRARIES,
    assert_calls_are_valid_or_caught,
    deliver,
    start,
    takes,
    walk,
)
from tests.support.written_calls import booking
from tokenway.engines.xgrammar import structural_tag

PLACE = {"type": "object", "properties": {"near": {"type": "boolean"}}, "required": ["near"]}
SCHEMAS = {
    "host": {"type": "string"},
    "guests": {"type": "integer"},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    "place": PLACE,
    "hosts": {"type": "number"},
}
VALUES = {"host": 'a "b"', "guests": 2, "tags": ["b"], "place": {"near": True}, "hosts": 4.5}


def book(required, properties=SCHEMAS, name="book"):
    definition = tool(name, strict=True, **properties)
    definition["function"]["parameters"]["required"] = required
    return definition


def values(keys):
    return {key: VALUES[key] for key in keys}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("name", formats.SAMPLES)
def test_a_parameter_may_follow_a_later_one_in_every_format(masks, name):
    model, tools = formats.model_of(name), [book(["guests"]), tool("now")]
    written = values(["guests", "hosts", "place", "host", "tags"])
    outcome = deliver(masks, model, booking(name, written), tools=tools)
    assert (list(outcome.finish.malformed), outcome.fault) == ([], None)
    assert json.loads(outcome.answer.tool_calls[0].arguments) == written


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("required", [[], ["host"], ["tags"], ["guests", "tags"]], ids=str)
def test_no_start_of_a_call_rules_out_a_parameter_and_none_comes_twice(masks, required):
    keys = ["host", "guests", "tags"]
    tools = [book(required, {key: SCHEMAS[key] for key in keys})]
    orders = [order for count in range(4) for order in permutations(keys, count)]
    taken = [o for o in orders if takes(masks, "qwen", hermes("book", **values(o)), tools=tools)]
    whole = [order for order in taken if len(order) == len(keys)]
    assert tuple(keys) in whole
    assert {frozenset(o) for o in taken} == {frozenset(o) for o in orders if {*required} <= {*o}}
    for order in taken:
        assert any(longer[: len(order)] == order for longer in whole), order
    twice = hermes("book", **values(keys)).replace("]}", '], "host": "x"}')
    assert not takes(masks, "qwen", twice, tools=tools)


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("style", [{"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_the_arguments_may_be_indented_or_compact(masks, style):
    arguments = json.dumps(values(["guests", "hosts", "host"]), **style)
    output = hermes("book").replace("{}", arguments)
    assert deliver(masks, "qwen", output, tools=[book(["guests"])]).fault is None


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("family", ["qwen", "v32", "harmony"])
def test_a_random_call_fits_its_tool(masks, family):
    definition = book(["tags"])
    for seed in range(4):
        outcome = walk(masks, family, seed, tools=[definition], tool_choice="required")
        assert_calls_are_valid_or_caught(outcome, {"book": definition["function"]["parameters"]})


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("name", ["hermes", "deepseek_v32"])
def test_many_required_parameters_may_stand_between(masks, name):
    keys = [f"p{n}" for n in range(19)]
    tools = [book(keys[4:], dict.fromkeys(keys, "integer")), tool("now")]
    output = booking(name, dict.fromkeys([*keys[3:], *keys[2::-1]], 1))
    assert deliver(masks, formats.model_of(name), output, tools=tools).fault is None


def test_further_orders_never_put_a_request_over_the_limit():
    tools = [book(["guests"], name=f"book{n}") for n in range(1000)]
    signatures = start("qwen", tools=tools)[1].tools
    assert (signatures[0].has_any_order, signatures[-1].has_any_order) == (True, False)


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen", "v32", "harmony"])
@pytest.mark.parametrize("required", [["hosts"], ["host"]], ids=str)
def test_deep_values_in_any_order_are_not_too_deep_for_vllm(family, required):
    from vllm.sampling_params import check_json_nesting

    schema = {"type": "null"}
    for _ in range(12):
        schema = {"properties": {"a": schema}}
    reader, constraint = start(family, tools=[book(required, dict.fromkeys(SCHEMAS, schema))])
    assert constraint.tools[0].has_any_order
    tag = structural_tag(reader.parser.grammar(constraint), models.model(family).vocabulary)
    check_json_nesting(tag, structural_tag=True)
