"""A request's thinking switch and effort become the template's own, whatever those are called."""

from functools import cache

import pytest

import tokenway
from tests.support import models
from tests.support.byte_models import byte_model, render
from tests.support.requests import assistant, call, result, user
from tokenway.formats.report import findings


@cache
def model_with(source):
    return byte_model("<think> </think>", "{{ messages[-1].content }}:" + source)


def written(source, **fields):
    return render(model_with(source), user("Hi"), **fields).prompt.removeprefix("Hi:")


def kwargs(**options):
    return {"chat_template_kwargs": options}


SWITCHES = {
    "a flag": "{{ 'ON' if reasoning is not defined or reasoning else 'OFF' }}",
    "a flag that is off by default": "{{ 'ON' if use_deep_thinking else 'OFF' }}",
    "a negated flag": "{{ 'OFF' if no_think else 'ON' }}",
    "words": "{{ {'enabled': 'ON', 'disabled': 'OFF'}.get(thinking_mode, 'EITHER') }}",
    "one word": "{{ 'OFF' if think_type == 'off' else 'ON' }}",
    "words for the usual name": "{{ 'ON' if thinking == 'enabled' else 'OFF' }}",
    "words that are printed": "{{ (thinking_option or 'on') | upper }}{{ '' if 'off' }}",
    "an effort of none": "{{ 'ON' if reasoning_effort == 'high' else 'OFF' if "
    "reasoning_effort | default('none') == 'none' else raise_exception('high or none') }}",
    "a budget of 0": "{{ 'OFF' if thinking_budget == 0 else 'ON' }}",
    "a word in the system text": "{{ 'OFF' if messages[0].role == 'system' "
    "and '/no_think' in messages[0].content else 'ON' }}",
    "another word for none": "{{ 'OFF' if thinking_effort == 'no_think' else 'ON' }}",
}


@pytest.mark.parametrize("source", SWITCHES.values(), ids=SWITCHES)
def test_every_spelling_of_the_switch_reaches_the_template(source):
    for on in (kwargs(enable_thinking=True), kwargs(thinking=True), {"reasoning_effort": "high"}):
        assert written(source, strict=True, **on) == "ON"
    for off in (
        kwargs(enable_thinking=False),
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
    ):
        assert written(source, strict=True, **off) == "OFF"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' if preserve_thinking else 'b' }}",
        "{{ thinking_budget }}",
        "{{ reasoning_instructions }}",
        "{{ strftime_now('%f') }}{% set unused = thinking_mode %}",
    ],
)
def test_other_variables_are_not_taken_for_a_switch(source):
    assert "thinking off" not in model_with(source).template.value.findings()


def test_the_templates_own_variable_counts_as_the_requests_choice():
    source = SWITCHES["words"]
    assert written(source, **kwargs(thinking_mode="disabled")) == "OFF"
    assert written(source, **kwargs(thinking_mode="other", enable_thinking=True)) == "EITHER"


WORDS_IN_MESSAGES = """{% set mode = namespace(thinks=true) %}
{%- for m in messages %}
{%- if m.role != 'assistant' and '/think' in m.content %}{% set mode.thinks = true %}
{%- elif m.role != 'assistant' and '/no_think' in m.content %}{% set mode.thinks = false %}
{%- endif %}{{ m.content.replace('/think', '').replace('/no_think', '').strip() }};
{%- endfor %}{{ '<think>' if mode.thinks else '<think></think>' }}"""


@pytest.mark.parametrize(
    ("first", "fields", "ending"),
    [
        ("a", {}, "<think>"),
        ("a", {"reasoning_effort": "none"}, "<think></think>"),
        ("a /think", kwargs(enable_thinking=False), "<think></think>"),
        ("a /no_think", {}, "<think></think>"),
        ("a /no_think", kwargs(enable_thinking=True), "<think>"),
    ],
)
def test_a_switch_that_the_template_reads_from_the_text_is_written_there(first, fields, ending):
    model = byte_model("<think> </think>", WORDS_IN_MESSAGES)
    rendered = render(model, user(first), assistant("b"), user("c"), strict=True, **fields)
    assert rendered.prompt == f"a;b;c;{ending}"
    assert findings(model)["thinking off"] == "/no_think in the last user message"


def test_a_word_that_the_template_only_removes_is_no_switch():
    model = byte_model(
        "", "{% for m in messages %}{{ m.content.replace('/no_think', '') }}{% endfor %}"
    )
    assert not model.switches_thinking


def test_a_model_with_efforts_and_no_switch_gets_its_lowest_and_says_so():
    rendered = render(
        model_with("{# </think> #}" + FALLS_BACK), user("Hi"), reasoning_effort="none"
    )
    assert (rendered.prompt, rendered.adjusted) == ("Hi:low", ["reasoning_effort"])


def test_an_adaptive_request_gets_a_templates_adaptive_mode():
    source = "{{ {'enabled': 'ON', 'disabled': 'OFF', 'adaptive': 'MAYBE'}[thinking_mode] }}"
    assert written(source, thinking={"type": "adaptive"}) == "MAYBE"
    assert written(SWITCHES["words"], thinking={"type": "adaptive"}) == "ON"


REFUSES = (
    "{% set level = thinking_effort | default('xhigh') %}"
    "{{ level if level in ('low', 'medium', 'xhigh') else raise_exception('unknown') }}"
)
FALLS_BACK = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
FALLS_BACK_UNNAMED = "{{ 'brief' if reasoning_effort == 'low' else 'long' }}"
FALLS_BACK_TO_OFF = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}"
PRINTS = "{{ reasoning_strength or 'high' }}"
FLAGGED = "{{ 'brief' if low_effort else 'long' }}"


@pytest.mark.parametrize(
    ("source", "effort", "expected", "is_adjusted"),
    [
        (REFUSES, "medium", "medium", False),
        (REFUSES, "high", "xhigh", True),
        (REFUSES, "minimal", "low", True),
        (FALLS_BACK, "max", "max", False),
        (FALLS_BACK, "medium", "high", True),
        (FALLS_BACK_UNNAMED, "high", "long", False),
        (FALLS_BACK_UNNAMED, "minimal", "brief", True),
        (FALLS_BACK_TO_OFF, "medium", "high", True),
        (FALLS_BACK_TO_OFF, "none", "no_think", False),
        (PRINTS, "xhigh", "xhigh", False),
        (FLAGGED, "low", "brief", False),
        (FLAGGED, "max", "long", True),
        (SWITCHES["a flag"], "low", "ON", False),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(source, effort, expected, is_adjusted):
    rendered = render(model_with(source), user("Hi"), reasoning_effort=effort)
    assert rendered.prompt == f"Hi:{expected}"
    assert rendered.adjusted == ["reasoning_effort"] * is_adjusted


def test_a_strict_model_refuses_an_effort_that_it_lacks_and_names_its_own():
    with pytest.raises(tokenway.InvalidRequest, match="only low, medium, xhigh"):
        written(REFUSES, strict=True, reasoning_effort="high")


def test_of_two_efforts_in_one_request_the_templates_own_wins():
    assert written(REFUSES, **kwargs(thinking_effort="low")) == "low"
    both = {"reasoning_effort": "medium", **kwargs(thinking_effort="low")}
    assert written(REFUSES, **both) == "low"
    with pytest.raises(tokenway.InvalidRequest, match="two efforts"):
        written(REFUSES, strict=True, **both)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")], "reasoning_effort": "max"}),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "max"}}),
        (
            "/v1/messages",
            {"messages": [user("Hi")], "max_tokens": 9, "output_config": {"effort": "max"}},
        ),
    ],
)
def test_every_protocol_reports_an_adjusted_effort(gateway, path, body):
    client = gateway("harmony", "<|channel|>final<|message|>Hello.")
    response = client.post(path, **body)
    assert "Reasoning: high\n" in client.engine.model_format.vocabulary.decode(
        client.engine.requests[-1].prompt
    )
    names = {"/v1/responses": "reasoning.effort", "/v1/messages": "output_config.effort"}
    assert response.headers["x-tokenway-adjusted"] == names.get(path, "reasoning_effort")


def test_a_request_overrides_a_default_in_the_templates_own_spelling(gateway, tmp_path):
    (path := tmp_path / "modes.jinja").write_text(SWITCHES["words"])
    defaults = {"thinking_mode": "disabled"}
    client = gateway("qwen", chat_template=str(path), default_chat_template_kwargs=defaults)
    assert client.render()["prompt"] == "OFF"
    assert client.render(reasoning_effort="high")["prompt"] == "ON"


def test_what_was_found_is_reported():
    assert model_with(SWITCHES["words"] + REFUSES).template.value.findings() == {
        "thinking on": 'thinking_mode="enabled"',
        "thinking off": 'thinking_mode="disabled"',
        "efforts": "low, medium, xhigh (through thinking_effort)",
        "past reasoning": "not written",
        "past arguments": "not written",
    }
    assert findings(models.model("r1"))["past arguments"] == "a JSON string"


CHUNKS = """
{%- for message in messages %}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}
        {%- for part in message.content %}
            {{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}
        {%- endfor %}
    {%- endif %}
    {{- message.tool_calls | map(attribute='function.arguments') | join }}</s>
{%- endfor %}"""


def test_past_reasoning_is_a_content_chunk_for_a_template_that_reads_only_that():
    history = [
        user("Go"),
        assistant(None, call("f", {}), reasoning_content="Why"),
        result("ok"),
        assistant("Done", reasoning_content="So"),
    ]
    prompt = render(byte_model("[THINK] [/THINK]", CHUNKS), *history).prompt
    assert prompt == "Go</s>[THINK]Why[/THINK]{}</s>ok</s>[THINK]So[/THINK]Done</s>"
    assert render(byte_model("", CHUNKS), *history).prompt == "Go</s>{}</s>ok</s>Done</s>"


def test_a_template_that_prints_any_content_gets_no_chunk():
    model = byte_model("", "{% for message in messages %}{{ message.content }}</s>{% endfor %}")
    assert render(model, user("Go"), assistant("Done", reasoning="So")).prompt == "Go</s>Done</s>"
