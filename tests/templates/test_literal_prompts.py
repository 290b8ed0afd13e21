"""Each built-in encoder's whole prompt for one conversation, as a text file beside this one."""

from pathlib import Path

import pytest

from tests.support.byte_models import byte_model, render
from tests.support.markers import PLACES, assert_stays_text
from tests.support.requests import assistant, call, result, schema_format, system, tool, user
from tokenway.offline import ChatFormat

PROMPTS = Path(__file__).parent / "prompts"


def deepseek(model_type):
    controls = "<think> </think> <｜User｜> <｜Assistant｜> <｜System｜> ｜DSML｜"
    return {
        "controls": controls,
        "bos": "<｜begin▁of▁sentence｜>",
        "stops": ["<｜end▁of▁sentence｜>"],
        "config": {"model_type": model_type},
    }


ENCODERS = {
    "deepseek_v32": deepseek("deepseek_v32"),
    "deepseek_v4": deepseek("deepseek_v4"),
    "deepseek_v41": deepseek("deepseek_v41"),
    "harmony": {
        "controls": "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        "stops": ["<|return|>"],
    },
    "kimi_k3": {
        "controls": "<|open|> <|close|> <|sep|>",
        "stops": ["<|end_of_msg|>"],
        "config": {"model_type": "kimi_k3"},
    },
}
TOOLS = [
    tool("find_train", "Find a train.", to="string", seats="integer"),
    tool("now", "The time."),
]
HISTORY = [
    system("Be brief."),
    user("Hello"),
    assistant("Hi.", reasoning_content="A greeting."),
    user("Two seats to Zürich?"),
    assistant(
        "Looking.",
        call("find_train", {"to": "Zürich", "seats": 2, "via": ["Bern", None]}, "a"),
        call("now", {}, "b"),
        reasoning_content="I need the time too.",
    ),
    result("09:00", "b"),
    result("IC 5", "a"),
]
DATE = {"chat_template_kwargs": {"current_date": "2026-01-02"}}


@pytest.fixture(scope="module", params=ENCODERS)
def model(request):
    model = byte_model(**ENCODERS[request.param])
    assert model.template.name == request.param
    return model


def test_a_tool_loop_is_written_as_its_maker_does(model):
    prompt = render(model, *HISTORY, tools=TOOLS, reasoning_effort="high", **DATE).prompt
    assert prompt + "\n" == (PROMPTS / f"{model.template.name}.txt").read_text("utf-8")


@pytest.mark.parametrize("place", PLACES)
def test_typed_markers_stay_text(model, place):
    typed = "x".join(model.vocabulary.controls)
    assert_stays_text(ChatFormat(model), model.vocabulary, place, typed)


def test_markers_that_are_typed_across_parts_stay_text(model):
    def controls(*texts):
        rendered = render(model, user([{"type": "text", "text": text} for text in texts]))
        return [id for id in rendered.token_ids if id in model.vocabulary.control_ids]

    for marker in model.vocabulary.controls:
        assert controls(marker[:3], marker[3:]) == controls("a", "b")


def v41(*messages, **fields):
    prompt = render(byte_model(**ENCODERS["deepseek_v41"]), *messages, strict=True, **fields).prompt
    return prompt.removeprefix("<｜begin▁of▁sentence｜>")


@pytest.mark.parametrize(("effort", "number"), [("low", 50), ("xhigh", 75), ("max", 100)])
def test_v41_writes_the_effort_as_a_number(effort, number):
    assert v41(user("Go"), reasoning_effort=effort).startswith(
        f"<｜System｜>Reasoning Effort: {number} (range"
    )


def test_v41_has_a_system_token_only_where_there_is_something_to_say():
    off = {"reasoning_effort": "none"}
    assert v41(system(""), user("a"), user("b"), system("Note"), **off) == (
        "<｜User｜>a\n\nb<｜System｜>Note<｜Assistant｜></think>"
    )
    assert v41(user("a"), tools=TOOLS, tool_choice="none", **off) == v41(user("a"), **off)
    assert v41(user("a"), response_format={"type": "json_object"}, **off).endswith(
        'to reply:\n{"type": "json_object"}<｜User｜>a<｜Assistant｜></think>'
    )


def test_v41_drops_past_reasoning_when_there_are_no_tools():
    assert "greeting" not in v41(*HISTORY[:4])


def k3(*messages, **fields):
    """With the tags in a form that is easier to read."""
    prompt = render(byte_model(**ENCODERS["kimi_k3"]), *messages, **fields).prompt
    spelling = {"<|open|>": "<", "<|close|>": "</", "<|sep|>": ">", "<|end_of_msg|>": "\n"}
    for token, text in spelling.items():
        prompt = prompt.replace(token, text)
    return prompt


def test_k3_without_thinking_has_no_effort_and_no_thoughts():
    assert k3({**user("a"), "name": 'A&"B'}, HISTORY[2], user("b"), reasoning_effort="none") == (
        '<message role="user" name="A&amp;&quot;B">a</message>\n'
        '<message role="assistant"><response>Hi.</response></message>\n'
        '<message role="user">b</message>\n'
        '<message role="assistant"><response>'
    )


def test_k3_is_told_of_a_required_call_and_a_schema():
    schema = schema_format({"type": "object", "properties": {}})
    assert k3(user("a"), tools=TOOLS, tool_choice="required", **schema).endswith(
        '<message role="system" type="tool-choice">'
        "The system is invoked with `tool_choice=required`.\n"
        "You MUST call tools in the next message.</message>\n"
        '<message role="system" type="response-format">'
        "The system is invoked with `response_format=json_schema`.\n"
        "Your response must be raw JSON data without markdown code blocks (```json) or any "
        "additional formatting.\nThe JSON data must match the following schema:\n"
        '```json\n{"properties":{},"type":"object"}\n```</message>\n'
        '<message role="assistant"><think>'
    )


def test_k3_keeps_broken_arguments_as_they_are():
    prompt = k3(user("a"), assistant(None, call("f", '{"to": "Zü')), result("no"))
    assert '<call tool="f" index="1"><json type="object">{"to": "Zü</json></call>' in prompt


def test_k3_takes_its_effort_by_either_name():
    own = k3(user("a"), chat_template_kwargs={"thinking_effort": "low"})
    assert own == k3(user("a"), reasoning_effort="minimal")
    assert "`thinking_effort=low`" in own
    assert "`thinking_effort=max`" in k3(user("a"))


def test_k3_can_continue_a_thought_or_an_answer():
    go_on = {"continue_final_message": True}
    assert k3(user("a"), assistant(None, reasoning="First,"), **go_on).endswith("<think>First,")
    assert k3(user("a"), assistant("It is"), **go_on).endswith("</think><response>It is")
