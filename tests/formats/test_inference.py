"""Formats that are derived from a template, or from a tokenizer's `response_template`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import formats, models
from tests.support.byte_models import byte_model, render
from tests.support.new_formats import FORMATS, new_model
from tests.support.parsing import parse
from tests.support.requests import assistant, call, result, user
from tests.support.strategies import texts
from tests.support.walks import LlguidanceMasks, assert_calls_are_valid_or_caught, walk
from tokenway import SetupError
from tokenway.formats import report
from tokenway.formats.format_file import as_format_file

BOOK = formats.TOOLS[0]["function"]["parameters"]


@pytest.fixture(scope="module", params=FORMATS)
def markup(request):
    return FORMATS[request.param]


@pytest.fixture(scope="module")
def model(markup):
    return new_model(markup)


def read_back(writer, reader, turn):
    chat = models.chat_format(writer)
    request = {"messages": [user("Go")], "tools": formats.TOOLS}
    prompt = chat.render(request).token_ids
    whole = chat.render(request | {"messages": [user("Go"), turn], "add_generation_prompt": False})
    reply = models.chat_format(reader).parse(request, whole.token_ids[len(prompt) :])
    calls = [(made.name, json.loads(made.arguments)) for made in reply.tool_calls]
    return reply.reasoning, reply.content, calls, reply.malformed


def test_the_format_is_inferred_and_nothing_stays_unread(model, markup):
    expected = "inferred" if "thought_markup" in markup else "none"
    assert (model.reasoning.name, model.calls.name) == (expected, "inferred")
    assert [warning for warning in report.warnings(model) if "read back" in warning] == []


@settings(max_examples=15)
@given(text=texts("<|turn|>", "<|done|>").map("a{}z".format), seats=st.integers(), data=st.data())
def test_other_turns_than_the_probes_are_read_back(model, markup, text, seats, data):
    thought = f"Hm. {text}" if "thought_markup" in markup else None
    booking = ("book", {"to": text, "seats": seats, "via": [text, "Thun"]})
    made = data.draw(st.lists(st.sampled_from([booking, ("now", {})]), max_size=3))
    content = None if made else text
    calls = (call(name, values, f"id{n}") for n, (name, values) in enumerate(made))
    turn = assistant(content, *calls, reasoning=thought)
    assert read_back(model, model, turn) == (thought, content, made, [])


def test_its_grammar_gives_valid_calls(model):
    for seed in range(3):
        fields = {"tools": formats.TOOLS[:1], "tool_choice": "required"}
        outcome = walk(LlguidanceMasks, model, seed, **fields)
        assert outcome.finish.reason == "tool_calls"
        assert_calls_are_valid_or_caught(outcome, {"book": BOOK})


def test_what_was_inferred_can_be_passed_back_as_a_file(model, markup, tmp_path):
    path = tmp_path / "format.yaml"
    path.write_text(text := as_format_file(model.reasoning.value, model.calls.value), "utf-8")
    other = new_model(markup, format_file=str(path))
    assert (other.calls.name, other.parsers.misreads_calls) == (str(path), False)
    assert as_format_file(other.reasoning.value, other.calls.value) == text


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("{{ '<reasoning>' if add_generation_prompt }}", "Hm.</reasoning>Yes."),
        ("{{ ''.split('◁/think▷')[-1] }}{# ◁think▷ #}", "◁think▷Hm.◁/think▷Yes."),
        ("{{ '<|BEGIN_THOUGHT|>' if add_generation_prompt }}", "Hm.<|END_THOUGHT|>Yes."),
    ],
)
def test_a_thought_is_found_where_the_template_drops_past_ones(source, output):
    model = byte_model("<|BEGIN_THOUGHT|> <|END_THOUGHT|>", formats.TEMPLATE + source)
    reply = parse(model, output)
    assert (model.reasoning.name, reply.reasoning, reply.content) == ("inferred", "Hm.", "Yes.")


NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
RESPONSE_TEMPLATES = [
    (
        {"open": "<act>", "close": "</act>", "content": "json"},
        '<act>{"name": "book", "arguments": {"to": "Bern", "seats": 2}}</act>',
    ),
    (
        {
            "open": ["<acts>"],
            "close_pattern": r"</acts>\s*",
            "content": "json",
            "transform_each": True,
            "transform": {"function": {"name": "{tool}", "arguments": "{input}"}},
        },
        '<acts>[{"tool": "book", "input": {"to": "Bern", "seats": 2}}]</acts>',
    ),
    (
        {"open_pattern": r"\s*<act (?P<name>\w+)>", "close": "</act>", "content": "json"}
        | {"transform": NAMED},
        '<act book>{"to": "Bern", "seats": 2}</act>',
    ),
    (
        {
            "open_pattern": r"<act>\s*<to=(?P<name>[^>\n]+)>",
            "close_pattern": r"</to>\s*</act>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": NAMED,
        },
        "<act>\n<to=book>\n<p=to>\nBern\n</p>\n<p=seats>\n2\n</p>\n</to>\n</act>",
    ),
    (
        {
            "open_pattern": r"<act>do:(?P<name>\w+)",
            "close": "</act>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            "transform": NAMED,
        },
        "<act>do:book{to:<q>Bern<q>,seats:2}</act>",
    ),
    (
        {"open": "<act>", "close": "</act>", "content": "python-call-list", "transform_each": True}
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
        "<act>[book(to='Bern', seats=2)]</act>",
    ),
]


def with_response_template(calls, **options):
    fields = {
        "thinking": {"open": "<mull>", "close_pattern": r"</mull>\s*"},
        "content": {"close_pattern": r"\s*(?:</s>|<eot>)"},
        "tool_calls": {"repeats": True, **calls},
    }
    spec = {"start_anchor": ";", "fields": fields}
    return byte_model("<act> </act>", formats.TEMPLATE, response_template=spec, **options), spec


@pytest.mark.parametrize(("field", "written"), RESPONSE_TEMPLATES)
def test_a_response_template_is_followed_as_transformers_follows_it(field, written):
    from transformers.utils.chat_parsing import parse_response

    model, spec = with_response_template(field)
    output = f"<mull>Hm.</mull>\nOn it.{written}"
    reply, theirs = (
        parse(model, output, tools=formats.TOOLS),
        parse_response(output, spec, prefix=""),
    )
    assert (model.reasoning.name, model.calls.name) == ("hf", "hf")
    assert (reply.reasoning, reply.content) == (theirs["thinking"], theirs["content"])
    (made,) = reply.tool_calls
    assert (made.name, json.loads(made.arguments)) == ("book", {"to": "Bern", "seats": 2})
    assert "Bern" in json.dumps(theirs["tool_calls"])


@pytest.mark.parametrize(
    "field", [{"open": "<act>", "content": "kv-lines"}, {"open_pattern": "("}, {"open": []}]
)
def test_a_response_template_that_cannot_be_followed_is_reported(field):
    model, _ = with_response_template(field)
    assert model.calls.value is None
    assert any("response_template" in warning for warning in report.warnings(model))
    with pytest.raises(SetupError, match="no response_template whose calls can be read"):
        with_response_template(field, tool_call_parser="hf")


def test_html_in_a_value_is_no_argument_where_keys_are_tags():
    model, made = new_model(FORMATS["tags around JSON"]), ("book", {"to": "a<b>z", "seats": 2})
    assert read_back(model, model, assistant(None, call(*made))) == (None, None, [made], [])


@pytest.fixture(scope="module", params=["{}:open", "lab|{}", "｜lab_{}:v2｜"])
def affixed(request):
    """A model whose tags all have this prefix or suffix, and that pattern."""
    names = map(request.param.format, "think think_fast calls call sep key value".split())
    controls = {f"<{slash}{name}>": False for name in names for slash in ("", "/")}
    source = f"{{%- set affixed = '{request.param}' %}}" + models.template("affixed")
    return byte_model(controls, source), request.param


def test_tags_that_a_template_puts_together_are_inferred(affixed):
    model, _ = affixed
    assert (model.reasoning.name, model.calls.name, report.warnings(model)) == (
        "inferred",
        "inferred",
        [],
    )
    calls = (call(name, values, f"id{n}") for n, (name, values) in enumerate(formats.CALLS))
    turn = assistant(formats.CONTENT, *calls, reasoning=formats.THOUGHT)
    assert read_back(model, model, turn) == (formats.THOUGHT, formats.CONTENT, formats.CALLS, [])


def test_typed_text_stays_text_between_tags_that_are_put_together(affixed):
    model, pattern = affixed
    end = f"</{pattern.format('value')}>"
    turn = assistant(None, call("book", {"to": f"a{end}b", "via": [end], end: 1}))
    ids = render(model, user(end), turn, result("ok"), tools=formats.TOOLS).token_ids
    assert ids.count(model.vocabulary.controls[end]) == 3


def test_a_template_that_demands_reasoning_gets_an_empty_field(affixed):
    model, pattern = affixed
    think = pattern.format("think")
    prompt = render(model, user("a"), assistant("b"), user("c"), strict=True).prompt
    assert prompt == f"user:a</s>assistant:<{think}></{think}>b</s>user:c</s>assistant:<{think}>"


@pytest.mark.parametrize(("effort", "name"), [("low", "think_fast"), ("high", "think")])
def test_a_thought_ends_with_the_tag_of_its_effort(affixed, effort, name):
    model, pattern = affixed
    ids = models.encode(model, f"Hm.</{pattern.format(name)}>Yes.</s>")
    request = {"messages": [user("Go")], "reasoning_effort": effort}
    reply = models.chat_format(model).parse(request, ids)
    assert (reply.reasoning, reply.content, reply.malformed) == ("Hm.", "Yes.", [])
