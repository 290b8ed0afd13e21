"""The grammars of every declared format, and of every reference family, in both libraries."""

import pytest

from tests.support import families, formats, models
from tests.support.requests import THINK, WEATHER, schema_format, tool
from tests.support.walks import (
    LlguidanceMasks,
    VllmMasks,
    assert_calls_are_valid_or_caught,
    assert_valid_or_caught,
    start,
    walk,
)

FORM = tool(
    "write",
    strict=True,
    text="string",
    title={"type": "string", "minLength": 2, "maxLength": 9},
    mode={"enum": ["a", "b c", 3]},
    count={"type": "integer", "minimum": -5, "maximum": 250},
    tags={"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
    place={
        "type": "object",
        "properties": {"near": {"type": "boolean"}, "name": {"type": "string"}},
        "required": ["near"],
    },
)
CLOSED = tool("ls")
CLOSED["function"]["parameters"]["additionalProperties"] = False
TOOLS = [FORM, WEATHER, CLOSED]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
BOTH = pytest.mark.parametrize(
    "masks", [LlguidanceMasks, pytest.param(VllmMasks, marks=pytest.mark.vllm)]
)
REFERENCES = [pytest.param(name, marks=pytest.mark.golden) for name in families.NAMES]


@pytest.fixture(params=[*(f"format {name}" for name in formats.SAMPLES), *REFERENCES])
def model(request):
    _, is_format, name = request.param.rpartition("format ")
    return formats.model_of(name) if is_format else families.on_bytes(name)


def rest_after_refusal(masks, model, text, **fields):
    """The part of the text that the grammar does not take."""
    reader, constraint = start(model, **fields)
    matcher, ids = masks(model, reader.parser.grammar(constraint)), models.encode(model, text)
    for place, id in enumerate(ids):
        if not (matcher.allowed()[id] and matcher.accept(id)):
            return model.vocabulary.decode(ids[place:])
    return ""


@BOTH
@pytest.mark.parametrize("name", formats.SAMPLES)
def test_a_strict_grammar_takes_the_literal_output_and_no_wrong_value(masks, name):
    model, output = formats.model_of(name), formats.SAMPLES[name].output + "</s>"
    if name == "llama3_json":  # It is held to one call a turn.
        output = output.partition(";")[0] + "</s>"
    tools = [{**each, "function": each["function"] | {"strict": True}} for each in formats.TOOLS]
    assert rest_after_refusal(masks, model, output, tools=tools) == ""
    wrong = output.replace("2", "x", 1)
    assert rest_after_refusal(masks, model, wrong, tools=tools).startswith("x")


@BOTH
@pytest.mark.parametrize("name", REFERENCES)
def test_a_strict_grammar_takes_every_reference_output(masks, name):
    model, checked = families.on_bytes(name), 0
    for case in families.cases(name, "outputs"):
        request = {key: value for key, value in case["request"].items() if key != "model"}
        if "tools" in request:
            tools = [{**t, "function": t["function"] | {"strict": True}} for t in request["tools"]]
            rest = rest_after_refusal(masks, model, case["output"], **request | {"tools": tools})
            assert rest == "", case["id"]
            checked += 1
    assert checked or families.spec(name)["call_shape"] is None


@BOTH
def test_whatever_is_sampled_under_a_grammar_is_what_was_asked_for(masks, model):
    think = THINK if model.can_think else {}
    for seed, budget in enumerate((None, 2)):
        fields = schema_format(SCHEMAS["write"]) | think
        outcome = walk(masks, model, seed, budget=budget, **fields)
        assert (outcome.finish.reason, list(outcome.finish.malformed)) == ("stop", [])
        assert_valid_or_caught(outcome, outcome.answer.content, SCHEMAS["write"])
    if model.calls.value is None:
        return
    named = {"type": "function", "function": {"name": "write"}}
    choices = [("required", None), ("required", 2), (named, None), (named, 2), ("auto", None)]
    for seed, (choice, budget) in enumerate(choices):
        outcome = walk(masks, model, seed, budget=budget, tools=TOOLS, tool_choice=choice, **think)
        names = [call.name for call in outcome.answer.tool_calls]
        assert names or choice == "auto"
        assert choice != named or names == ["write"]
        assert_calls_are_valid_or_caught(outcome, SCHEMAS)
