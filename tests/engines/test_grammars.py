"""Both grammar libraries must accept and reject the same outputs, token by token."""

import json
from functools import partial

import pytest

import tokenway
from tests.support import models
from tests.support.requests import (
    THINK,
    WEATHER,
    WHOLE_CALLS,
    dsml,
    hermes,
    schema_format,
    tool,
    xml,
)
from tests.support.walks import LIBRARIES, deliver, matchers, start, succeeds, takes
from tokenway.core.grammar import JsonValue
from tokenway.engines.xgrammar import structural_tag

NUMBER = schema_format(
    {
        "type": "object",
        "properties": {"n": {"type": "integer"}},
        "required": ["n"],
        "additionalProperties": False,
    }
)
STRICT = tool("get_weather", strict=True, city="string")
ESCAPED = r'"\u00e9\/\ud83d\ude00\\u"'
ANALYSIS = "<|channel|>analysis<|message|>{hm<|end|><|start|>assistant"


@pytest.fixture(params=LIBRARIES)
def allows(request):
    return partial(takes, request.param)


@pytest.mark.parametrize(
    ("family", "fields", "before"),
    [
        ("v32", THINK, "free {text <think>\n</think>"),
        ("v32", {}, ""),
        ("qwen", {}, "<think>\nhm\n</think>\n\n"),
        ("qwen", {}, ""),
        ("llama", {}, ""),
        ("harmony", {}, f"{ANALYSIS}<|channel|>final<|message|>"),
        ("harmony", {}, "<|channel|>final <|constrain|>json<|message|>"),
    ],
)
def test_reasoning_is_free_and_the_answer_is_bound(allows, family, fields, before):
    assert allows(family, before + '{"n": 1}', **NUMBER, **fields)
    for bad in ('{"n": "x"}', 'Sure: {"n": 1}', '{"n": 1} Done', '{"n": 1', ""):
        assert not allows(family, before + bad, **NUMBER, **fields)


def test_a_thought_cannot_be_ended_by_eos_or_by_spelling_its_tag(allows):
    assert not allows("v32", "hm", **NUMBER, **THINK)
    spelled = models.spell_out("v32", 'hm</think>{"n": 1}')
    assert not allows("v32", spelled, **NUMBER, **THINK)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number"}, ["0.5", "-1e-3", "10"], ["01", "1.", "1e"]),
        ({"type": "string"}, ['"a <b> \\n <think>"', ESCAPED], ['"<|im_end|>"', '"\t"', r'"\u1x"']),
        ({"type": "string", "maxLength": 9}, ['"鱻 ab"', ESCAPED], ['"a\tb"']),
        ({"type": "string", "pattern": "^https://[a-z./]+$"}, ['"https://a.b/c"'], ['"http://a"']),
        ({"type": "integer", "minimum": -3, "maximum": 12}, ["-3", "12"], ["-4", "13", "1.5"]),
        ({"type": "array", "items": {"type": "null"}, "maxItems": 1}, ["[null]"], ["[null, null]"]),
        ({"type": "object", "required": ["a"]}, ['{"a": [1, {}]}'], ["{}"]),
        (
            {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}},
            ['{"a": null, "bad": 1}', '{"b": 1}'],
            ['{"a": 1}', '{"a": null, "a": 1}'],
        ),
        (
            {"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a": 1}', '{"b": 1}', '{"a": 1, "b": 2}'],
            ["{}"],
        ),
    ],
)
def test_a_schema_allows_what_it_should_and_no_more(allows, schema, good, bad):
    verdicts = {text: allows("qwen", text, **schema_format(schema)) for text in good + bad}
    assert verdicts == {text: text in good for text in good + bad}


def test_json_object_takes_any_object(allows):
    wanted = {"response_format": {"type": "json_object"}}
    assert allows("llama", '{"a": [1, {"b": null}]}', **wanted)
    assert not allows("llama", "[1]", **wanted)


@pytest.mark.parametrize("family", WHOLE_CALLS)
def test_a_required_call_follows_its_schema(allows, family):
    fields, good = {"tools": [WEATHER, tool("ls")], "tool_choice": "required"}, WHOLE_CALLS[family]
    thought = (
        "</think>"
        if family == "r1"
        else "<|channel|>final<|message|>"
        if family == "harmony"
        else ""
    )
    assert allows(family, good, **fields)
    assert not allows(family, good.replace("city", "town"), **fields)
    assert not allows(family, good.replace("get_weather", "unknown"), **fields)
    assert not allows(family, thought + "No.", **fields)
    named = {"type": "function", "function": {"name": "ls"}}
    assert not allows(family, good, **fields | {"tool_choice": named})


@pytest.mark.parametrize("family", WHOLE_CALLS)
def test_a_strict_tool_leaves_the_choice_free_but_binds_the_arguments(allows, family):
    thought = (
        "</think>"
        if family == "r1"
        else "<|channel|>final<|message|>"
        if family == "harmony"
        else ""
    )
    assert allows(family, thought + "No need: 1 < 2 {.", tools=[STRICT])
    assert allows(family, WHOLE_CALLS[family], tools=[STRICT])
    assert not allows(family, WHOLE_CALLS[family].replace("city", "town"), tools=[STRICT])


def test_text_may_come_before_a_strict_call(allows):
    assert allows("v32", "hm</think>On it." + WHOLE_CALLS["v32"], tools=[STRICT], **THINK)
    for thought in ("", "<think>hm</think>", "<think>a <tool_call>?</think>"):
        assert allows("qwen", f"{thought}On it.\n{WHOLE_CALLS['qwen']}", tools=[STRICT])
        assert not allows("qwen", f"{thought}On it.\n{hermes('get_weather')}", tools=[STRICT])


def test_parallel_calls_can_be_ruled_out(allows):
    two, fields = (
        f"{hermes('ls')}\n{hermes('ls')}",
        {"tools": [tool("ls")], "tool_choice": "required"},
    )
    assert allows("qwen", two, **fields)
    assert not allows("qwen", two, parallel_tool_calls=False, **fields)


def test_with_tools_and_a_schema_either_will_do(allows):
    assert allows("qwen", WHOLE_CALLS["qwen"], tools=[WEATHER], **NUMBER)
    assert allows("qwen", '{"n": 1}', tools=[WEATHER], **NUMBER)
    assert not allows("qwen", "Hello", tools=[WEATHER], **NUMBER)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer"}, 12, 1.5),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 5}, 5, 0),
        ({"type": "string", "pattern": "^[a-z]{1,3}$"}, "abc", "abcd"),
        ({"enum": ["a", "b"]}, "a", "c"),
        ({"type": ["integer", "null"]}, 3, True),
        ({"type": "array", "items": {"$ref": "#/$defs/count"}}, [1, 2], ["x"]),
    ],
)
def test_tagged_values_follow_their_schema(allows, schema, good, bad):
    definition = tool("f", strict=True, x=schema, text="string")
    definition["function"]["parameters"]["$defs"] = {"count": {"type": "integer"}}
    for value, expected in ((good, True), (bad, False)):
        assert allows("v32", dsml("f", x=value, text="a</b\n"), tools=[definition]) == expected
        written = value if isinstance(value, str) else json.dumps(value)
        assert allows("coder", xml(x=written, text="a</b\n"), tools=[definition]) == expected


def test_a_property_may_be_named_like_a_keyword(gateway):
    assert (
        gateway("qwen", "{}")
        .try_chat(**schema_format({"properties": {"not": {}, "if": {}}}))
        .status_code
        == 200
    )


def test_a_schema_that_only_the_library_finds_wrong_is_refused_too():
    with pytest.raises(tokenway.InvalidRequest, match="cannot be enforced"):
        matchers("llama").create(JsonValue({"type": "string", "pattern": "("}))


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 2.5e-07, 0),
        ({"type": "string", "minLength": 1}, "<html>", ""),
        ({"type": "string", "maxLength": 3}, "<\n<", "abcd"),
        ({"type": "string", "pattern": "^https://"}, 'https://"<', "http://a"),
    ],
)
def test_a_tagged_value_that_is_held_loosely_is_stopped_or_caught(masks, schema, good, bad):
    fields = {"tools": [tool("f", strict=True, x=schema)]}
    for family, write in (("v32", partial(dsml, "f")), ("coder", xml)):
        assert deliver(masks, family, write(x=good), **fields).fault is None
        assert not succeeds(masks, family, write(x=bad), **fields)


@pytest.mark.parametrize("masks", LIBRARIES)
def test_text_beside_a_strict_tool_may_name_the_tags_of_a_thought(masks):
    text = "Use <think> and </think>."
    assert deliver(masks, "qwen", f"<think>a</think>{text}", tools=[STRICT]).answer.content == text


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("family", WHOLE_CALLS)
def test_the_operator_can_have_the_name_or_also_the_arguments_enforced(masks, family):
    def allows(level, old, new):
        output = WHOLE_CALLS[family].replace(old, new)
        return takes(masks, family, output, tools=[WEATHER], level=level)

    assert allows("function", "city", "town")
    assert not allows("function", "get_weather", "unknown")
    assert allows("parameter", "Paris", "Bern")
    assert not allows("parameter", "city", "town")


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen", "v32"])
def test_a_deep_schema_with_many_optional_keys_is_not_too_deep_for_vllm(family):
    from vllm.sampling_params import check_json_nesting

    schema = {"type": "null"}
    for _ in range(40):
        schema = {"type": "array", "items": {"properties": {"a": schema}}}
    wide = tool("f", strict=True)
    wide["function"]["parameters"]["properties"] = {f"p{n}": {"type": "array"} for n in range(600)}
    wide["function"]["parameters"]["properties"]["p0"] = schema
    reader, constraint = start(family, tools=[wide])
    tag = structural_tag(reader.parser.grammar(constraint), models.model(family).vocabulary)
    check_json_nesting(tag, structural_tag=True)
