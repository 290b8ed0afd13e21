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
    ("pattern", {"type": "string", "pattern": "(?<=a)b"}),
    ("pattern", {"type": "string", "pattern": r"^(a)\1$"}),
    ("pattern", {"type": "string", "pattern": "a$b"}),
    ("pattern", {"type": "string", "pattern": "("}),
    ("pattern", {"type": "string", "pattern": "(?m:^a$)"}),
    ("pattern", {"type": "string", "pattern": "(?i)é"}),
    ("multipleOf", {"type": "integer", "multipleOf": 999_983}),
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("maxLength", {"format": "email", "maxLength": 254}),
    ("format", {"type": "string", "format": "colour"}),
    ("not", {"not": {"type": "null"}}),
    ("type", {"type": "foo"}),
    ("$ref", {"$ref": "other.json"}),
    ("patternProperties", {"patternProperties": {"^a": {}, "^b": {}}}),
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
    ("multipleOf", {"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}),
    ("pattern", {"pattern": "^(ab)+$", "maxLength": 1}),
]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE + IMPOSSIBLE)
def test_a_refusal_names_the_keyword_and_its_path(gateway, keyword, schema):
    client = gateway("qwen", strict=(keyword, schema) in UNENFORCEABLE)
    for fields in (schema_format(holding(schema)), {"tools": [tool("f", strict=True, x=schema)]}):
        assert f"`{keyword}` at #/properties/x:" in refusal(client.try_chat(**fields))
    assert client.engine.requests == []


@pytest.mark.parametrize("family", ["qwen", "v32", "coder"])
@pytest.mark.parametrize(("keyword", "schema"), IMPOSSIBLE)
def test_a_required_call_that_no_arguments_fit_is_refused(gateway, family, keyword, schema):
    response = gateway(family).try_chat(tools=[tool("f", x=schema)], tool_choice="required")
    assert f"`{keyword}` at #/properties/x:" in refusal(response)


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE)
def test_a_grammar_goes_on_without_the_keyword_and_the_header_names_it(gateway, keyword, schema):
    client = gateway("qwen")
    for field, fields in [
        ("response_format", schema_format(holding(schema))),
        ("tools[1].parameters", {"tools": [WEATHER, tool("f", strict=True, x=schema)]}),
        ("tools[0].parameters", {"tools": [tool("f", x=schema)], "tool_choice": "required"}),
    ]:
        assert client.try_chat(**fields).headers["x-tokenway-adjusted"] == f"{field}.{keyword}"
        assert client.engine.requests[-1].grammar is not None


def test_no_text_of_the_clients_gets_into_the_header(gateway):
    response = gateway("qwen").try_chat(**schema_format({"properties": {"é, x": 5}}))
    assert response.headers["x-tokenway-adjusted"] == "response_format"


@pytest.mark.parametrize(
    ("pattern", "adjusted"), [("^a+$", None), ("^a.*$", "tools[0].parameters.pattern")]
)
def test_a_pattern_on_a_raw_string_holds_unless_it_could_match_the_closing_tag(
    gateway, pattern, adjusted
):
    definition = tool("f", strict=True, x={"type": "string", "pattern": pattern})
    response = gateway("v32").try_chat(tools=[definition])
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, adjusted)


def test_what_can_be_done_without_never_puts_a_request_over_the_limit(gateway):
    slugs = {f"p{n}": {"pattern": "^[a-z]+(-[a-z]+)*$", "maxLength": 40 + n} for n in range(40)}
    response = gateway("qwen").try_chat(**schema_format({"properties": slugs}))
    assert response.headers["x-tokenway-adjusted"] == "response_format.maxLength"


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
    assert client.try_chat(tools=tools[:2], tool_choice="required").status_code == 200
    assert "--max-schema-size" in refusal(client.try_chat(tools=tools, tool_choice="required"))


def test_three_hundred_ordinary_tools_are_within_the_limits(gateway):
    client = gateway("qwen", max_model_len=1_000_000)
    client.engine.context_length = None
    response = client.try_chat(tools=mcp_tools(300), tool_choice="required")
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)
