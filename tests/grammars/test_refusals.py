"""Schemas that are not valid, that nothing fits, or that would cost too much."""

import json

import pytest

from tests.support.heavy import chain, fan_out, mcp_tools
from tests.support.requests import WEATHER, hermes, schema_format, tool
from tests.support.walks import LIBRARIES, succeeds


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


INVALID = [
    ("pattern", {"type": "string", "pattern": "("}),
    ("type", {"type": "int"}),
    ("$ref", {"$ref": "other.json"}),
    ("$ref", {"$ref": "#/$defs/nothing"}),
    ("$dynamicRef", {"$dynamicRef": "#a"}),
    ("patternProperties", {"patternProperties": {"(": {}}, "additionalProperties": False}),
    ("minimum", {"type": "integer", "minimum": "3"}),
    ("required", {"type": "string", "required": True}),
]
ONLY_CHECKED = [
    ({"type": "string", "pattern": "(?<=a)b"}, "ab", "b"),
    ({"type": "string", "pattern": r"^(a)\1$"}, "aa", "ab"),
    ({"type": "string", "pattern": "(?m:^a$)"}, "b\na", "ba"),
    ({"type": "string", "pattern": "(?i)é"}, "É", "e"),
    ({"type": "string", "pattern": r"\Aa\Z"}, "a", "ab"),
    ({"type": "integer", "multipleOf": 999_983}, 1_999_966, 1),
    ({"format": "email", "maxLength": 9}, "a@b.org", "abcd@b.org"),
    ({"type": "string", "format": "colour", "not": {"const": "a"}}, "red", "a"),
    ({"patternProperties": {"^a": {"type": "null"}, "^b": {}}}, {"b": 1}, {"a": 1}),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
    (
        {"properties": {"a": {}}, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
        {"a": 1, "b": 2},
        {"a": 1},
    ),
    (
        {
            "$ref": "#/properties/x/$defs/a",
            "$defs": {"a": {"properties": {"b": {}}}},
            "unevaluatedProperties": False,
        },
        {"b": 1},
        {"c": 1},
    ),
]
IMPOSSIBLE = [
    ("enum", {"type": "integer", "enum": []}),
    ("minimum", {"type": "integer", "minimum": 5, "maximum": 1}),
    ("minLength", {"type": "string", "minLength": 5, "maxLength": 1}),
    ("minItems", {"type": "array", "minItems": 5, "maxItems": 1}),
    ("anyOf", {"anyOf": []}),
    ("multipleOf", {"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}),
    ("pattern", {"type": "string", "pattern": "^(ab)+$", "maxLength": 1}),
]
MISTYPED = [
    ("enum", {"type": "integer", "enum": ["1", "2", "any"]}, 2),
    ("enum", {"type": ["boolean", "null"], "enum": ["True", 0]}, True),
    ("enum", {"type": "array", "items": {"type": "string"}, "enum": ["a", "b"]}, ["b"]),
    ("const", {"type": "integer", "const": "2"}, 2),
]
EVERY_CALL = {"tool_strict_level": "parameter"}


@pytest.mark.parametrize(("keyword", "schema"), INVALID + IMPOSSIBLE + [m[:2] for m in MISTYPED])
def test_a_refusal_names_the_keyword_and_its_path(gateway, keyword, schema):
    client = gateway("qwen")
    for fields in (schema_format(holding(schema)), {"tools": [tool("f", strict=True, x=schema)]}):
        assert f"`{keyword}` at #/properties/x:" in refusal(client.try_chat(**fields))
    assert client.engine.requests == []


@pytest.mark.parametrize("family", ["qwen", "v32", "coder"])
@pytest.mark.parametrize(("keyword", "schema"), IMPOSSIBLE)
def test_a_required_call_that_no_arguments_fit_is_refused(gateway, family, keyword, schema):
    response = gateway(family).try_chat(tools=[tool("f", x=schema)], tool_choice="required")
    assert f"`{keyword}` at #/properties/x:" in refusal(response)


@pytest.mark.parametrize(("keyword", "schema"), INVALID)
def test_a_tool_that_is_not_strict_goes_on_without_the_keyword(gateway, keyword, schema):
    value = {"minimum": 1, "patternProperties": {"a": 1}}.get(keyword, "a")
    client = gateway("qwen", hermes("f", x=value))
    response = client.try_chat(tools=[WEATHER, tool("f", x=schema)], tool_choice="required")
    assert response.headers["x-tokenway-adjusted"] == f"tools[1].parameters.{keyword}"
    assert (response.status_code, client.engine.requests[-1].grammar is not None) == (200, True)


@pytest.mark.parametrize(("keyword", "schema"), IMPOSSIBLE)
def test_a_tool_that_no_arguments_fit_stops_no_request_that_can_do_without(
    gateway, keyword, schema
):
    tools = [WEATHER, tool("f", x=schema)]
    client = gateway("qwen", hermes("f", x=1), hermes("get_weather", city=1), **EVERY_CALL)
    response = client.try_chat(tools=tools)
    assert response.headers["x-tokenway-adjusted"] == f"tools[1].parameters.{keyword}"
    assert response.json()["choices"][0]["finish_reason"] == "tool_calls"
    assert client.try_chat(tools=tools).json()["error"]["code"] == "invalid_output"


@pytest.mark.parametrize(("keyword", "schema", "value"), MISTYPED)
def test_values_of_the_wrong_type_are_left_out_and_reported(gateway, keyword, schema, value):
    client = gateway("qwen", hermes("f", x=value), **EVERY_CALL)
    response = client.try_chat(tools=[tool("f", x=schema)])
    assert response.headers["x-tokenway-adjusted"] == f"tools[0].parameters.{keyword}"
    (made,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"x": value}


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        *((schema, value, "2") for _, schema, value in MISTYPED),
        ({"type": "number", "enum": [1, "2"]}, 1, 2),
        ({"type": "integer", "enum": [1.0]}, 1, 2),
    ],
)
def test_an_optional_parameter_is_held_to_its_type_and_the_values_of_it(masks, schema, good, bad):
    optional = tool("f", x=schema)
    optional["function"]["parameters"]["required"] = []
    fields = {"tools": [optional], "tool_choice": "required"}
    outputs = [hermes("f", x=value) for value in (good, bad)]
    assert [succeeds(masks, "qwen", output, **fields) for output in outputs] == [True, False]


def test_no_text_of_the_clients_gets_into_the_header(gateway):
    response = gateway("qwen").try_chat(tools=[tool("f", **{"é, x": 5}), tool("g", strict=True)])
    assert response.headers["x-tokenway-adjusted"] == "tools[0].parameters"


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize(("schema", "good", "bad"), ONLY_CHECKED)
def test_a_keyword_that_no_grammar_holds_to_is_still_enforced(masks, schema, good, bad):
    fields = schema_format(holding(schema))
    texts = [json.dumps({"x": value}) for value in (good, bad)]
    assert [succeeds(masks, "llama", text, **fields) for text in texts] == [True, False]


def test_what_can_be_done_without_never_puts_a_request_over_the_limit(gateway):
    words = {f"p{n}": {"pattern": "^[a-z]+$", "maxLength": 40 + n} for n in range(40)}
    response = gateway("qwen", "{}").try_chat(**schema_format({"properties": words}))
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)


@pytest.mark.parametrize(
    "schema",
    [holding({"$ref": "#"}), {"anyOf": [{"$ref": "#"}, {"type": "null"}]}],
    ids=["never ends", "never starts"],
)
def test_endless_recursion_is_refused(gateway, schema):
    assert "`$ref` at #" in refusal(gateway("qwen").try_chat(**schema_format(schema)))


COSTLY = {
    "long pattern": ({"pattern": "(" * 100_000 + ")" * 100_000}, "--max-pattern-length"),
    "nested pattern": ({"pattern": "(" * 1000 + "a" + ")" * 1000}, "nested over 32"),
    "repeated repeats": ({"pattern": "^((a{99}){99}){99}$"}, "--max-schema-size"),
    "ambiguous pattern": ({"pattern": "^" + ".?" * 300 + "$"}, "--max-schema-size"),
    "chain of references": (chain(10_000), "nested over 100"),
    "chain of objects": (chain(10_000, holding), "nested over 100"),
    "doubling": (chain(40, lambda link: {"prefixItems": [link, link]}), "--max-schema-size"),
    "fan-out": (fan_out(400), "--max-schema-size"),
    "product of unions": (
        {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": 99 + n}]} for n in range(30)]},
        "--max-schema-size",
    ),
    "optional properties": (
        {"properties": {f"p{n}": {} for n in range(2000)}},
        "--max-schema-size",
    ),
    "patterns against values": (
        {"enum": [f"{n}" + "a" * 300 for n in range(300)], "pattern": "(a|b)*a[ab]{60}$"},
        "--max-schema-size",
    ),
    "long enum": ({"enum": list(range(200_000))}, "--max-schema-size"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_costly_schema_never_reaches_a_grammar_compiler(gateway, case):
    client, (schema, cause) = gateway("v32"), COSTLY[case]
    assert cause in refusal(client.try_chat(**schema_format(schema)))
    assert client.engine.requests == []


def test_the_limit_holds_for_all_tools_together_strict_or_not(gateway):
    tools = [{"function": {"name": f"f{n}", "parameters": fan_out(100)}} for n in range(6)]
    client = gateway("v32")
    assert client.try_chat(tools=tools[:2], tool_choice="required", max_tokens=1).status_code == 200
    assert "--max-schema-size" in refusal(client.try_chat(tools=tools, tool_choice="required"))


def test_three_hundred_ordinary_tools_are_within_the_limits(gateway):
    client = gateway("qwen", max_model_len=1_000_000)
    client.engine.context_length = None
    response = client.try_chat(tools=mcp_tools(300), tool_choice="required", max_tokens=1)
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)
