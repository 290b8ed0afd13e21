"""A call that can run has the arguments that the model meant."""

import re

import pytest

from tests.parsers.test_drift import BOOK, every_format
from tests.support.formats import CALLS, SAMPLES, TOOLS, model_of
from tests.support.parsing import parse, whole_calls
from tests.support.requests import tool, xml

QUOTE = '<|"|>'
TAGGED = [
    "qwen3_coder",
    "seed_oss",
    "glm47",
    "minimax_m2",
    "minimax_m3",
    "minicpm5",
    "muse_glimmer",
]


def optional(definition, *keys):
    parameters = definition["function"]["parameters"]
    parameters["required"] = [key for key in parameters["required"] if key not in keys]
    return definition


def in_json(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("frame", ["<|tool_call>call:{}<tool_call|>", "call:{}", "{}"])
def test_gemmas_strings_are_read_between_pythons_brackets(frame):
    output = frame.format(f"shell(line={QUOTE}ls -l, (a){QUOTE}, seconds=5)")
    reply = parse(
        model_of("gemma4"), output, tools=[tool("shell", line="string", seconds="integer")]
    )
    assert whole_calls(reply) == [("shell", {"line": "ls -l, (a)", "seconds": 5})]
    assert reply.malformed == ["tool_call"]


@every_format
@pytest.mark.parametrize("strict", [False, True])
def test_no_damage_leaves_the_formats_markers_in_a_value(name, strict):
    """Each tag is left out in turn. The arguments are optional, so that none is missed."""
    model, output = model_of(name), SAMPLES[name].output
    book = tool("book", to="string", seats="integer", via="array")
    tools = [optional(book, "seats", "via"), TOOLS[1]]
    for tag in re.finditer(r"<!\[CDATA\[|\]\]>|\]<\]minimax\[>\[|<[^<>]+>|['\"]", output):
        damaged = output[: tag.start()] + output[tag.end() :]
        for _, arguments in whole_calls(parse(model, damaged, tools=tools, strict=strict)):
            assert not re.search(r"<\||<｜|\]<\]|CDATA|\]\]>|<arg_|<param", str(arguments)), damaged


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("gemma4", f"<|tool_call>call:f{{a:x{QUOTE}}}<tool_call|>"),
        ("gemma4", f'<|tool_call>call:f{{a:"{QUOTE}x{QUOTE}"}}<tool_call|>'),
        ("gemma4", in_json(f'{{"a": "{QUOTE}x{QUOTE}"}}')),
        (
            "glm47",
            "<tool_call>f<arg_key>a</arg_key><arg_value><arg_value>x</arg_value></tool_call>",
        ),
        ("qwen3_coder", xml(a="x\n<parameter=other>\ny")),
        ("qwen3_coder", xml(b="y <parameter=a>\nx")),
        ("qwen3_coder", xml(a="x", b="y").replace("=b", "=a")),
        ("hermes", in_json('{"a": "x", "a": "y"}')),
        ("hermes", in_json('{"a": "x"}, "a": "y"')),
        ("hermes", in_json('{"a": "x"}, "arguments": {"c": "y"}')),
        ("hermes", in_json('{"a": 02134}')),
        ("hermes", in_json('{"a": "x" + "y"}')),
        ("hermes", in_json(r'{"a": "C:\new\dir"}')),
        ("hermes", in_json(r'{"a": "\frac{\pi}{2}"}')),
        ("llama4_pythonic", "[f(a=os.getcwd())]"),
        ("llama4_pythonic", '[f(a="x" + "y")]'),
        ("llama4_pythonic", '[f(a="x".upper(), b="y")]'),
    ],
)
def test_a_call_that_would_run_with_other_arguments_cannot_run(name, output):
    reply = parse(model_of(name), output, tools=[optional(tool("f", a="string", b="string"), "b")])
    assert whole_calls(reply) == []
    assert reply.malformed or reply.content == output


@pytest.mark.parametrize(
    ("name", "output", "schema", "value"),
    [
        ("hermes", in_json(r'{"a": "find(\d)\nnext"}'), "string", "find(\\d)\nnext"),
        ("hermes", in_json(r'{"a": "C:\Users\dir"}'), "string", r"C:\Users\dir"),
        ("hermes", in_json('{"a": "x", "a": "x"}'), "string", "x"),
        ("llama4_pythonic", "[f(a=02134)]", "string", "02134"),
        ("llama4_pythonic", "[f(a=12_345_678_901_234_567_891)]", "integer", 12345678901234567891),
        ("qwen3_coder", xml(a="007"), {}, "007"),
        ("qwen3_coder", xml(a="+41"), {"type": ["string", "number"]}, "+41"),
        ("qwen3_coder", xml(a="08"), "integer", 8),
        (
            "qwen3_coder",
            xml(a="Write <parameter=b> there."),
            "string",
            "Write <parameter=b> there.",
        ),
    ],
)
def test_a_value_keeps_its_meaning(name, output, schema, value):
    reply = parse(model_of(name), output, tools=[optional(tool("f", a=schema, b="string"), "b")])
    assert whole_calls(reply) == [("f", {"a": value})]


def with_to(name, written, schema, *, is_optional=True, **request):
    """The sample's first call, with another first argument."""
    output = re.sub(r"<!\[CDATA\[Bern\]\]>|Bern", written, SAMPLES[name].output)
    book = optional(tool("book", to=schema, seats="integer", via="array"), *["to"] * is_optional)
    reply = parse(model_of(name), output, tools=[book, TOOLS[1]], **request)
    first, second = whole_calls(reply)
    assert second == CALLS[1]
    return first[1], reply.malformed


@pytest.mark.parametrize("name", [*TAGGED, "deepseek_v32", "kimi_k3"])
@pytest.mark.parametrize(
    ("written", "schema"), [("null", {"enum": ["a"]}), ("None", {"enum": ["a"]}), ("", "boolean")]
)
def test_an_optional_value_that_stands_for_none_is_left_out(name, written, schema):
    rest = {"seats": 2, "via": ["Thun"]}
    assert with_to(name, written, schema) == (rest, ["tool_arguments"])
    assert with_to(name, written, schema, strict=True)[0] == {"to": written, **rest}
    assert with_to(name, written, schema, is_optional=False)[0] == {"to": written, **rest}


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("written", "schema", "value"),
    [
        ("null", "string", "null"),
        ("", "string", ""),
        ("null", {"enum": ["null", "a"]}, "null"),
        (" ", {"enum": [" ", ","]}, " "),
        ("nullable", {"enum": ["nullable"]}, "nullable"),
        ("null", {"enum": ["a", None]}, None),
    ],
)
def test_an_optional_value_that_the_schema_allows_stays(name, written, schema, value):
    assert with_to(name, written, schema) == (BOOK[1] | {"to": value}, [])


def test_an_optional_member_of_a_nested_object_is_left_out_too():
    output = '§<tool_call>§<invoke name="f">§<a>§<on>§</on>§<n>1§</n>§</a>§</invoke>§</tool_call>'
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}, "n": {"type": "integer"}}}
    reply = parse(
        model_of("minimax_m3"), output.replace("§", "]<]minimax[>["), tools=[tool("f", a=schema)]
    )
    assert whole_calls(reply) == [("f", {"a": {"n": 1}})]


@pytest.mark.parametrize("name", ["qwen3_coder", "seed_oss"])
@pytest.mark.parametrize("head", ["now/>", "now />", "now>\n<parameter=utc/>\n</function>"])
def test_a_tag_may_close_itself(name, head):
    output = SAMPLES[name].output.replace("now>\n</function>", head)
    tools = [TOOLS[0], optional(tool("now", utc="boolean"), "utc")]
    reply = parse(model_of(name), output, tools=tools)
    assert (reply.content, whole_calls(reply)) == ("Booking.", CALLS)
    assert "tool_call" in reply.malformed


@pytest.mark.parametrize("strict", [False, True])
def test_muses_commentary_is_content(strict):
    output = SAMPLES["muse_glimmer"].output.replace("to=user", "to=commentary")
    reply = parse(model_of("muse_glimmer"), output, tools=TOOLS, strict=strict)
    assert (reply.content, whole_calls(reply), reply.malformed) == ("Booking.", CALLS, [])


def test_a_tool_may_be_named_commentary():
    output = SAMPLES["muse_glimmer"].output.replace("now", "commentary")
    reply = parse(model_of("muse_glimmer"), output, tools=[TOOLS[0], tool("commentary")])
    assert (whole_calls(reply), reply.malformed) == ([BOOK, ("commentary", {})], [])
