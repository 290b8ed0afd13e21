"""Numbered call ids and TypeScript tools, on a short template that asks for both."""

import json

import pytest

from tests.support.byte_models import byte_model, render
from tests.support.markers import PLACES, assert_stays_text
from tests.support.requests import assistant, call, result, user
from tokenway.offline import ChatFormat

TEMPLATE = """
{{- (tools_ts_str or tools | tojson) if tools }}
{%- for message in messages %}
    {{- '|' + (message.tool_call_id + '=' if message.role == 'tool' else '') + message.content }}
    {%- for call in message.tool_calls %}
        {{- call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}
    {%- endfor %}
{%- endfor %}"""


@pytest.fixture(scope="module")
def model():
    return byte_model("<|tool_call_argument_begin|>", TEMPLATE)


def history(model, first, second, third):
    messages = [
        user("Go"),
        assistant(None, call("f", {}, first), call("g", {}, second)),
        result("one", first),
        result("two", second),
        assistant(None, call("f", {}, third)),
        result("three", third),
    ]
    return render(model, *messages).prompt.replace("<|tool_call_argument_begin|>{}", ";")


@pytest.mark.parametrize(
    "ids",
    [
        ("call_a", "toolu_b", "c"),
        ("functions_f_0", "functions_g_1", "functions_f_2"),
        ("same", "same", "same"),
        ("functions.f:0", "functions.f:0", "functions.g:9"),
        ("functions.f:0", "functions.g:1", "functions.f:2"),
    ],
)
def test_history_gets_numbered_ids_whatever_the_client_sends_back(model, ids):
    assert history(model, *ids) == (
        "|Go|functions.f:0;functions.g:1;|functions.f:0=one|functions.g:1=two"
        "|functions.f:2;|functions.f:2=three"
    )


def test_the_models_own_numbers_stay_when_earlier_turns_are_gone(model):
    assert "|functions.g:8=two" in history(model, "functions.f:7", "functions.g:8", "c")


def test_results_in_another_order_keep_their_calls(model):
    made = assistant(None, call("f", {}, "a"), call("g", {}, "b"))
    prompt = render(model, user("Go"), made, result("two", "b"), result("one", "a")).prompt
    assert prompt.endswith("|functions.g:1=two|functions.f:0=one")


def declared(model, *functions):
    tools = [{"type": "function", "function": function} for function in functions]
    return render(model, user("Go"), tools=tools).prompt.removesuffix("|Go")


def test_tools_are_declared_in_typescript(model):
    stop = {"type": "object", "description": "A stop.", "properties": {"id": {"type": "integer"}}}
    parameters = {
        "type": "object",
        "properties": {
            "via": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 3},
            "to": {"type": "string", "description": "Where.\n\nA city.", "minLength": 2},
            "class": {"enum": ["first", 2, None], "default": "first"},
            "days": {"type": "array", "items": {"type": "integer", "minimum": 1}},
            "bike": {"type": ["boolean", "null"], "default": False},
            "seat": {"anyOf": [{"type": "object", "additionalProperties": False}, {}]},
        },
        "required": ["to"],
        "$defs": {"Stop": stop},
    }
    tree = {"type": "object", "properties": {"child": {"$ref": "#"}}}
    functions = [
        {"name": "find_train", "description": "Find a train.", "parameters": parameters},
        {"name": "walk", "parameters": tree},
        {"name": "now"},
    ]
    assert declared(model, *functions) == (
        """\
# Tools

## functions
namespace functions {
// A stop.
interface Stop {
  id?: number
}
// Find a train.
type find_train = (_: {
  // Where.

  // A city.
  // minLength: 2
  to: string,
  // Default: False
  bike?: boolean | null,
  // Default: "first"
  class?: "first" | 2 | None,
  days?: Array<
    // minimum: 1
    number
  >,
  seat?: {
    [k: string]: never
  } | any,
  // maxItems: 3
  via?: Array<Stop>
}) => any;
interface parameters {
  child?: parameters
}
type walk = (_: parameters) => any;
type now = (_: {}) => any;
}
"""
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "string"}]},
        {"$ref": "#/definitions/a"},
        {"type": "string", "enum": [1]},
        {"type": [["string"]]},
        {"type": "object", "properties": 5},
        {"type": "array", "items": [{}]},
        {"type": "string", "description": ["a"]},
    ],
)
def test_a_schema_that_typescript_cannot_express_is_declared_in_sorted_json(model, schema):
    function = {"parameters": {"properties": {"x": schema}}, "name": "f"}
    expected = json.dumps([{"type": "function", "function": function}], sort_keys=True)
    assert declared(model, function) == expected


@pytest.mark.parametrize("place", ["description", "property name"])
def test_typed_markers_stay_text_in_typescript(model, place):
    assert "namespace" in ChatFormat(model).render(PLACES[place]("a")).prompt
    assert_stays_text(
        ChatFormat(model), model.vocabulary, place, "</s>x<|tool_call_argument_begin|>"
    )
