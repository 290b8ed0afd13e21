"""Whatever a model samples under a grammar's masks, our parser reads back as what was asked for."""

import pytest

from tests.support import models
from tests.support.requests import THINK, WEATHER, hermes, schema_format, tool
from tests.support.walks import (
    LlguidanceMasks,
    VllmMasks,
    assert_calls_are_valid_or_caught,
    assert_valid_or_caught,
    start,
    walk,
)

MIXED = tool(
    "write",
    strict=True,
    text="string",
    title={"type": "string", "minLength": 2, "maxLength": 9},
    body={"type": "string", "minLength": 1},
    mode={"enum": ["a", "b c", 3, None]},
    count={"type": "integer", "minimum": -5, "maximum": 250},
    tags={"type": "array", "items": {"type": "string", "pattern": "^.*$"}, "maxItems": 2},
    extra={"type": "object", "additionalProperties": {"type": ["string", "boolean"]}},
)
TOOLS = [MIXED, WEATHER, tool("ls")]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
MAKERS = ["qwen3", "deepseek-v3.2", "gpt-oss", "llama-3.1", "mistral-7b-instruct-v0.3"]
CASES = [
    *(pytest.param(LlguidanceMasks, family) for family in models.FAMILIES),
    *(
        pytest.param(VllmMasks, family, marks=pytest.mark.vllm)
        for family in [*models.FAMILIES, *MAKERS]
    ),
]


def thinking(family):
    return THINK if models.model(family).switches_thinking else {}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize(("masks", "family"), CASES)
def test_a_required_call_is_valid_or_caught(masks, family, budget):
    for seed in range(8):
        fields = {"tools": TOOLS if seed % 2 else [MIXED], "tool_choice": "required"}
        outcome = walk(masks, family, seed, budget=budget, **fields, **thinking(family))
        assert (outcome.finish.reason, bool(outcome.answer.tool_calls)) == ("tool_calls", True)
        assert_calls_are_valid_or_caught(outcome, SCHEMAS)


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize(("masks", "family"), CASES)
def test_an_answer_under_a_schema_is_valid_or_caught(masks, family, budget):
    fields = {**schema_format(SCHEMAS["write"]), **thinking(family)}
    for seed in range(4):
        outcome = walk(masks, family, seed, budget=budget, **fields)
        assert (outcome.finish.reason, list(outcome.finish.malformed)) == ("stop", [])
        assert_valid_or_caught(outcome, outcome.answer.content, SCHEMAS["write"])


@pytest.mark.parametrize(("masks", "family"), CASES)
def test_a_strict_call_that_the_model_chooses_to_make_is_valid_or_caught(masks, family):
    for seed in range(8):
        assert_calls_are_valid_or_caught(
            walk(masks, family, seed, tools=TOOLS, **thinking(family)), SCHEMAS
        )


@pytest.mark.vllm
def test_the_mask_of_one_grammar_does_not_come_from_the_cache_of_another():
    """xgrammar 0.2.8 took two rules that differ only in a token's id for the same."""
    fields = {"tools": [WEATHER], "tool_choice": "required"}
    reader, constraint = start("qwen", **fields)
    VllmMasks("qwen", reader.parser.grammar(constraint))
    for id in models.encode("qwen", "<think>hm</think>\n\n"):
        reader.feed(id)
    masks = VllmMasks("qwen", reader.parser.grammar(constraint))
    for id in models.encode("qwen", hermes("get_weather", city="Paris") + "<|im_end|>"):
        assert masks.allowed()[id]
        assert masks.accept(id)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": "string", "maxLength": 300}, '"ab'),
        ({"type": "string", "pattern": "^[a-zé一-龥 ]{1,300}$"}, '"ab'),
        ({"type": "string", "minLength": 1}, '"<'),
    ],
)
def test_every_token_in_a_mask_is_then_accepted(schema, written):
    reader, constraint = start("llama", **schema_format(schema))
    masks = VllmMasks("llama", reader.parser.grammar(constraint))
    assert all(masks.accept(id) for id in models.encode("llama", written))
    allowed = masks.allowed().nonzero()[0].tolist()
    assert len(allowed) > 10_000
    assert [id for id in allowed if not masks.would_accept(id)] == []
