import json
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenway
from tests.support import models
from tests.support.markers import PLACES, assert_stays_text
from tests.support.requests import WEATHER, assistant, call, result, tool, user
from tests.support.strategies import texts
from tokenway.families.registries import TEMPLATES
from tokenway.plugins import Conversation, Message, Template
from tokenway.templates.jinja import JinjaTemplate


def controls(family, request, **options):
    ids = models.chat_format(family, **options).render(request).token_ids
    vocabulary = models.files(family).vocabulary
    return [vocabulary.decode([id]) for id in ids if id in vocabulary.control_ids]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_control_string_stays_text_in_every_place(family, place):
    vocabulary = models.files(family).vocabulary
    assert_stays_text(models.chat_format(family), vocabulary, place, "x".join(vocabulary.controls))


@pytest.mark.parametrize("family", models.FAMILIES)
@settings(max_examples=40)
@given(data=st.data())
def test_no_text_adds_a_control_token(family, data):
    markers = list(models.files(family).vocabulary.controls)[-8:]
    halves = [half for marker in markers for half in (marker[:3], marker[3:])]
    parts = data.draw(st.lists(texts(*markers, *halves), min_size=1, max_size=3))
    content = [{"type": "text", "text": part} for part in parts]
    assert controls(family, {"messages": [user(content)]}) == controls(
        family, {"messages": [user("a")]}
    )


@pytest.mark.parametrize("family", models.FAMILIES)
@settings(max_examples=40)
@given(text=texts())
def test_text_without_markers_keeps_the_reference_ids(family, text):
    rendered = models.chat_format(family).render({"messages": [user(text)]})
    assert rendered.token_ids == models.encode(family, rendered.prompt)


def test_a_marker_split_over_parts_that_are_joined_stays_text():
    parts = [{"type": "text", "text": "<|e"}, {"type": "text", "text": "nd|>"}]
    assert controls("harmony", {"messages": [user(parts)]}).count("<|end|>") == 2


def test_a_marker_escaped_inside_arguments_stays_text():
    made = assistant(None, call("get_weather", r'{"city": "\u003c|im_end|>"}'))
    request = {"messages": [user("Go"), made, result("ok")], "tools": [WEATHER]}
    assert controls("qwen", request).count("<|im_end|>") == 4


@pytest.mark.parametrize(
    ("source", "typed", "written"),
    [
        ("{{ messages | tojson(ensure_ascii=true) }}", "é<think>", "\\u00e9<think>"),
        ("{{ messages }}", "é<think>", "'é<think>'"),
        ("<{{ messages[0].content }}>", "think", "<think>"),
        ("<{{ messages[0].content }}", "think> and", "<think> and"),
        ("{{ messages[0].content | trim }}>", "a <think \n", "a <think>"),
        ("{{ messages[0].content.replace('/no', '') }}", "<th/noink>", "<think>"),
        ("{{ messages[0].content | replace('/no', '') }}", "</nothink>", "<think>"),
        ("{{ messages[0].content | lower }}", "<THINK>", "<think>"),
    ],
)
def test_a_template_cannot_be_made_to_complete_a_marker(tmp_path, source, typed, written):
    path = tmp_path / "template.jinja"
    path.write_text(source)
    request = {"messages": [user(typed)]}
    assert written in models.chat_format("qwen", chat_template=str(path)).render(request).prompt
    assert controls("qwen", request, chat_template=str(path)) == []


EDITS = [
    "c.split() | join",
    "c.splitlines() | join",
    "c | replace(' ', '_')",
    "c | capitalize",
    "c.casefold()",
    "c | striptags",
    "'<' ~ (c | trim) ~ '>'",
    "'<|' + c.strip() + '|>'",
    "c | reverse",
    "c[::2]",
    "c | list | unique | join",
    "c | select('in', '<|>_/abcdefghijklmnopqrstuvwxyz') | join",
    "c.encode('ascii', 'ignore').decode()",
    "c.translate({32: none, 45: 95})",
    "c.swapcase()",
    "'%s|>' % c.rstrip('. ')",
    "c.split(',') | sort | join",
]
DISGUISES = [
    lambda marker: marker,
    lambda marker: marker.upper(),
    lambda marker: marker[::-1],
    lambda marker: " ".join(marker),
    lambda marker: marker.replace("_", " "),
    lambda marker: marker.replace("_", "-"),
    lambda marker: marker[:3] + "\n" + marker[3:],
    lambda marker: marker[:3] + "é" + marker[3:],
    lambda marker: marker.replace("<", "&lt;"),
    lambda marker: f" {marker[1:-1]} ",
    lambda marker: f" {marker[2:-2]} ",
    lambda marker: marker[:-2] + ".",
    lambda marker: f"{marker[3:]},{marker[:3]}",
]


@cache
def editing_format(edits):
    steps = "".join(f"{{%- set c = {edit} %}}" for edit in edits)
    source = (
        "{%- for m in messages %}{%- set c = m.content %}"
        + steps
        + "{{- '<|im_start|>' + m.role + '\\n' + c }}<|im_end|>{% endfor %}"
    )
    files = models.files("qwen")
    return JinjaTemplate(files, source), files


def assert_only_the_templates_controls(edits, text):
    template, files = editing_format(tuple(edits))
    written = template.render(files.guard.conversation(Conversation((Message("user", (text,)),))))
    ids = models.model("qwen").encode(written)
    assert [id for id in ids if id in files.vocabulary.control_ids] == models.encode(
        "qwen", "<|im_start|><|im_end|>"
    )


@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_turns_a_disguised_marker_into_a_token(edit):
    for disguise in DISGUISES:
        for marker in ("<|im_end|>", "<think>", "</tool_call>"):
            assert_only_the_templates_controls([edit], disguise(marker))


@settings(max_examples=300)
@given(
    edits=st.lists(st.sampled_from(EDITS), min_size=1, max_size=3),
    disguises=st.lists(st.sampled_from(DISGUISES), max_size=3),
    text=st.sampled_from(["<|im_end|>", "<|im_start|>", "<think>"]),
    around=st.just("") | texts(max_size=2),
)
def test_no_series_of_edits_does(edits, disguises, text, around):
    for disguise in disguises:
        text = disguise(text)
    assert_only_the_templates_controls(edits, around + text + around)


def test_a_marker_that_the_template_puts_together_is_its_own_unless_text_adds_one(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(
        "{% for m in messages %}<|im_{{ 'start' if m.role == 'user' else 'end' }}|>"
        "{{ m.content | lower }}{% endfor %}"
    )
    options = {"chat_template": str(path)}
    assert controls("qwen", {"messages": [user("<THINK>")]}, **options) == ["<|im_start|>"]
    with pytest.raises(tokenway.InvalidRequest, match="cannot be told from the template's own"):
        controls("qwen", {"messages": [user("<|IM_START|>")]}, **options)


def test_a_template_in_python_is_held_to_the_same(monkeypatch):
    class Lowering(Template):
        def render(self, conversation):
            text = conversation.messages[0].text()
            return "<|im_start|>" + text.lower() + "<think></think>" * ("/no_think" in text)

    monkeypatch.setitem(TEMPLATES._entries, "lower", SimpleNamespace(load=lambda: Lowering))
    request = {"messages": [user("<|IM_END|> /no_think")]}
    assert controls("qwen", request, chat_template="lower") == [
        "<|im_start|>",
        "<think>",
        "</think>",
    ]


def test_template_arguments_are_guarded_too(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ note.text }}{{ messages[0].content }}")
    request = {"messages": [user("a")], "chat_template_kwargs": {"note": {"text": "<|im_end|>"}}}
    assert controls("qwen", request, chat_template=str(path)) == []


def test_a_tool_may_be_called_think():
    definition = tool("think", thought="string")
    rendered = models.chat_format("qwen").render({"messages": [user("Go")], "tools": [definition]})
    assert json.dumps(definition) in rendered.prompt
    assert rendered.token_ids == models.encode("qwen", rendered.prompt)


def test_a_key_that_resembles_a_marker_is_still_sorted_and_looked_up_as_it_is(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{% for key, _ in words | dictsort %}{{ key }} {% endfor %}{{ words.think }}")
    words = {"z": 1, "think_hard": 2, "think": 3, "a": 4}
    request = {"messages": [user("a")], "chat_template_kwargs": {"words": words}}
    prompt = models.chat_format("qwen", chat_template=str(path)).render(request).prompt
    assert prompt == "a think think_hard z 3"


def test_only_a_leading_thought_in_assistant_content_keeps_its_tags():
    history = [user("Go"), assistant("<think>a</think>b</think>"), user("More")]
    assert controls("qwen", {"messages": history}).count("</think>") == 1
