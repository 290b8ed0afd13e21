import json

import pytest

from tests.support import models
from tests.support.formats import SAMPLES
from tests.support.parsing import calls, parse
from tests.support.requests import WEATHER, WHOLE_CALLS, dsml, hermes, tool, xml
from tokenway.families.registries import REASONING_PARSERS, TOOL_PARSERS

TOOLS = {"tools": [WEATHER, tool("ls")]}
PARIS = ("get_weather", '{"city": "Paris"}')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *(
            ("string", text, text)
            for text in ["0071", "null", "[3]", "\t\tpass  \n\n", "", "a</parameter>b"]
        ),
        ("integer", "12", 12),
        ("integer", "12345678901234567890", 12345678901234567890),
        ("boolean", "false", False),
        ("boolean", "True", True),
        ("array", '["a", 1]', ["a", 1]),
        ({"$ref": "#/$defs/count"}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ("integer", "twelve", "twelve"),
    ],
)
def test_xml_values_get_the_type_that_the_schema_gives(schema, written, value):
    definition = tool("f", x=schema)
    definition["function"]["parameters"]["$defs"] = {
        "count": {"type": "integer"},
        "code": {"type": "string"},
    }
    (made,) = parse("coder", xml(x=written), tools=[definition]).tool_calls
    assert made.arguments == json.dumps({"x": value})


def test_in_dsml_the_attribute_decides_the_type():
    reply = parse("v32", dsml("ls", a="19", b=19), **TOOLS)
    assert calls(reply) == [("ls", '{"a": "19", "b": 19}')]


def test_a_closing_tag_split_anywhere_leaves_the_value_exact():
    before, _, after = dsml("ls", x="echo a<b >").partition("</｜DSML｜parameter>")
    for cut in range(len("parameter>")):
        pieces = [before + "<", "/", "｜DSML｜", "parameter>"[:cut], "parameter>"[cut:] + after]
        reply = parse("v32", *pieces, **TOOLS)
        assert (reply.content, calls(reply)) == (None, [("ls", '{"x": "echo a<b >"}')])


def test_an_invoke_without_its_wrapper_is_a_call_and_is_flagged():
    bare = (
        dsml("get_weather", city="Paris")
        .replace("<｜DSML｜function_calls>\n", "")
        .replace("\n</｜DSML｜function_calls>", "")
    )
    reply = parse("v32", bare, **TOOLS)
    assert (reply.content, calls(reply), reply.malformed) == (None, [PARIS], ["tool_call"])


def test_a_dsml_value_that_is_not_json_arrives_as_a_string_and_is_flagged():
    reply = parse("v32", dsml("ls", x="oops").replace('"true"', '"false"'), **TOOLS)
    assert (calls(reply), reply.malformed) == ([("ls", '{"x": "oops"}')], ["tool_arguments"])


def test_stray_text_between_parameters_is_kept_and_the_call_survives():
    reply = parse(
        "v32", dsml("ls", a="1", b="2").replace("parameter>\n<｜", "parameter>\nhm<｜"), **TOOLS
    )
    assert (reply.content, calls(reply)) == ("hm", [("ls", '{"a": "1", "b": "2"}')])


@pytest.mark.parametrize("family", WHOLE_CALLS)
def test_a_call_cut_off_anywhere_is_never_completed(family):
    ids = models.encode(family, WHOLE_CALLS[family])
    assert calls(parse(family, ids, **TOOLS)) == [PARIS]
    for length in range(len(ids)):
        reply = parse(family, ids[:length], cut_off=True, **TOOLS)
        assert reply.finish_reason == "length"
        for name, arguments in calls(reply):
            assert name == PARIS[0]
            # What might have begun a closing tag is released, since it might as well be text.
            assert PARIS[1].startswith(arguments.partition("<")[0].removesuffix("\\n"))


@pytest.mark.parametrize("family", WHOLE_CALLS)
@pytest.mark.parametrize("request_fields", [{}, {**TOOLS, "tool_choice": "none"}])
def test_call_markup_is_content_when_no_tool_may_be_called(family, request_fields):
    reply = parse(family, WHOLE_CALLS[family], **request_fields)
    assert (calls(reply), reply.finish_reason) == ([], "stop")
    assert "Paris" in reply.content


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"arguments": {"city": "Paris"}, "name": "get_weather"}', PARIS),
        ('{"name": "get_weather", "arguments": "{\\"city\\": \\"Paris\\"}"}', PARIS),
        ('{"name": "ls"}', ("ls", "{}")),
        ('{"name": "ls", "arguments": null}', ("ls", "{}")),
        (
            '{"name":"ls","arguments":{"x":"} </tool_call> \\" \\\\"}}',
            ("ls", '{"x":"} </tool_call> \\" \\\\"}'),
        ),
        ('{"name": "unknown", "arguments": {}}', ("unknown", "{}")),
    ],
)
def test_json_calls_are_read_in_the_shapes_that_models_write(body, expected):
    reply = parse("qwen", f"<tool_call>\n{body}\n</tool_call>", **TOOLS)
    assert (reply.content, calls(reply), reply.malformed) == (None, [expected], [])


@pytest.mark.parametrize(
    "output",
    [
        '<tool_call>\n{"city": 1}\n</tool_call>',
        "<tool_call>{oops}</tool_call>",
    ],
)
def test_markup_that_is_no_call_is_given_back_whole(output):
    reply = parse("qwen", output, **TOOLS)
    assert (reply.content, calls(reply), reply.malformed) == (output, [], ["tool_call"])


def test_unbalanced_arguments_end_with_the_call():
    reply = parse(
        "qwen",
        '<tool_call>{"name": "ls", "arguments": {"a": [1</tool_call>\n' + hermes("ls"),
        **TOOLS,
    )
    assert (calls(reply), reply.malformed) == ([("ls", '{"a": [1'), ("ls", "{}")], ["tool_call"])


def test_text_after_a_call_is_kept():
    assert parse("qwen", f"One.\n{hermes('ls')}\nTwo.", **TOOLS).content == "One.\nTwo."


@pytest.mark.parametrize(
    "output",
    ['{"name": "Alice", "age": 3}', ' {"a": 1}', "{", '{"name": "ls", "age": 3}', "{not json}"],
)
def test_a_json_answer_from_llama_is_not_a_call(output):
    reply = parse("llama", output, **TOOLS)
    assert (reply.content, calls(reply)) == (output, [])


def test_llama_may_separate_calls_with_semicolons():
    reply = parse("llama", f"{WHOLE_CALLS['llama']}; {WHOLE_CALLS['llama']}", **TOOLS)
    assert (reply.content, calls(reply)) == (None, [PARIS, PARIS])


def test_newer_mistral_models_name_the_tool_first():
    reply = parse(
        "mistral",
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}[TOOL_CALLS]ls[CALL_ID]a[ARGS]{}',
        **TOOLS,
    )
    assert calls(reply) == [PARIS, ("ls", "{}")]


def test_without_parallel_calls_the_turn_ends_after_the_first():
    reply = parse("qwen", hermes("ls") + hermes("ls") + "more", parallel_tool_calls=False, **TOOLS)
    assert (reply.content, calls(reply), reply.finish_reason) == (
        None,
        [("ls", "{}")],
        "tool_calls",
    )


def test_stop_strings_never_cut_arguments():
    assert calls(parse("qwen", WHOLE_CALLS["qwen"], stop=["Paris", '"'], **TOOLS)) == [PARIS]


def test_every_built_in_parser_has_a_literal_output():
    """Harmony's is code, and has its own tests."""
    pinned = {TOOL_PARSERS[name] for name in [*SAMPLES, "openai"]}
    assert [name for name in TOOL_PARSERS if TOOL_PARSERS[name] not in pinned] == []
    names = [sample.reasoning_parser for sample in SAMPLES.values()]
    pinned = {REASONING_PARSERS[name] for name in [*names, "openai_gptoss"]}
    assert [name for name in REASONING_PARSERS if REASONING_PARSERS[name] not in pinned] == []


@pytest.mark.parametrize(
    "body",
    ['"why": "so", "name": "ls", "arguments": {}', '"name": "ls", "arguments": {}, "why": "so"'],
)
def test_a_member_that_no_call_has_is_kept_and_flagged(body):
    reply = parse("qwen", f"<tool_call>{{{body}}}</tool_call>", **TOOLS)
    assert (reply.content, calls(reply)) == ('"why": "so"', [("ls", "{}")])
    assert reply.malformed == ["tool_call"]
