"""Schemas that cannot be enforced, that nothing fits, or that would cost too much."""

import pytest

from tests.support.heavy import chain, fan_out, mcp_tools
from tests.support.requests import WEATHER, schema_format, tool


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


UNENFORCEABLE = [
    ("pattern", {"type": "string", "pattern": "^(?!abc)[a-z]+$"}),
    ("pattern", {"type": "string", "pattern": "(?<=a)b"}),
    ("pattern", {"type": "string", "pattern": r"^(a)\1$"}),
    ("pattern", {"type": "string", "pattern": "a$b"}),
    ("pattern", {"type": "string", "pattern": "("}),
    ("pattern", {"enum": ["a", "b"], "pattern": "a"}),
    ("multipleOf", {"type": "integer", "multipleOf": 2}),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    ("minimum", {"type": "integer", "minimum": "3"}),
]
IMPOSSIBLE = [
    ("enum", {"type": "integer", "enum": []}),
    ("enum", {"type": "integer", "enum": ["a"]}),
    ("minimum", {"type": "integer", "minimum": 5, "maximum": 1}),
    ("minLength", {"type": "string", "minLength": 5, "maxLength": 1}),
    ("minItems", {"type": "array", "minItems": 5, "maxItems": 1}),
    ("anyOf", {"anyOf": []}),
]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE + IMPOSSIBLE)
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


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE)
def test_a_tool_that_is_not_strict_goes_on_without_the_keyword_and_says_so(
    gateway, keyword, schema
):
    client, series = gateway("qwen"), 'tokenway_adjusted_requests_total{field="tools.parameters"}'
    before = client.metric(series)
    response = client.try_chat(tools=[WEATHER, tool("f", x=schema)], tool_choice="required")
    assert response.headers["x-tokenway-adjusted"] == "tools[1].parameters"
    assert client.metric(series) == before + 1
    assert (
        "x-tokenway-adjusted"
        not in client.try_chat(tools=[WEATHER], tool_choice="required").headers
    )


def test_a_pattern_on_a_raw_string_is_not_dropped_in_silence(gateway):
    client, schema = gateway("v32"), {"type": "string", "pattern": "^a+$"}
    response = client.try_chat(tools=[tool("f", x=schema)], tool_choice="required")
    assert response.headers["x-tokenway-adjusted"] == "tools[0].parameters"
    strict = client.try_chat(tools=[tool("f", strict=True, x=schema)])
    assert "`pattern` at #/properties/x" in refusal(strict)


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
    assert client.try_chat(tools=tools[:2], tool_choice="required").status_code == 200
    assert "--max-schema-size" in refusal(client.try_chat(tools=tools, tool_choice="required"))


def test_three_hundred_ordinary_tools_are_within_the_limits(gateway):
    client = gateway("qwen", max_model_len=1_000_000)
    client.engine.context_length = None
    response = client.try_chat(tools=mcp_tools(300), tool_choice="required")
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)
