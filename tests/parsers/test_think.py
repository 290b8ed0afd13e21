import pytest

from tests.support import models
from tests.support.parsing import calls, parse
from tests.support.requests import THINK, WEATHER, assistant, call, dsml, hermes, result, user

AFTER_RESULT = [user("Go"), assistant(None, call("f", {})), result("ok")]


def split(reply):
    return reply.reasoning, reply.content


@pytest.mark.parametrize("messages", [[user("Go")], AFTER_RESULT])
def test_the_prompts_tail_decides_where_the_output_starts(messages):
    assert split(parse("v32", "hm</think>Six", messages=messages, **THINK)) == ("hm", "Six")
    assert split(parse("v32", "hm</think>Six", messages=messages)) == (None, "hm</think>Six")


@pytest.mark.parametrize(
    ("family", "output", "expected"),
    [
        ("qwen", "<think>\nhm\n</think>\n\nSix\n", ("hm", "Six")),
        ("qwen", "Six <think>", (None, "Six <think>")),
        ("qwen", "</think>Six", (None, "Six")),
        ("r1", "<think>\nhm</think>Six", ("hm", "Six")),
        ("r1", "ok</think>Close it with </think>.", ("ok", "Close it with </think>.")),
    ],
)
def test_only_the_first_thought_is_one(family, output, expected):
    assert split(parse(family, output)) == expected


def test_a_typed_tag_at_the_end_of_the_prompt_opens_nothing():
    history = [user("Go"), assistant("Write <think>")]
    assert split(parse("qwen", " so", messages=history, continue_final_message=True)) == (
        None,
        " so",
    )


def test_a_tag_spelled_in_ordinary_tokens_is_text():
    reply = parse("r1", "a", models.spell_out("r1", "</think>"), "b</think>c")
    assert split(reply) == ("a</think>b", "c")


def test_a_family_without_tag_tokens_is_parsed_from_text():
    ids = models.encode("llama", "<think>hm</think>Six <")
    reply = models.chat_format("llama", reasoning_parser="qwen3").parse(
        {"messages": [user("Go")]}, ids
    )
    assert split(reply) == ("hm", "Six <")


def test_a_cut_off_thought_is_reasoning():
    reply = parse("r1", "first I", cut_off=True)
    assert (*split(reply), reply.finish_reason, reply.malformed) == ("first I", None, "length", [])


def test_a_turn_that_ends_in_a_thought_is_kept_and_flagged():
    reply = parse("r1", "so maybe")
    assert (*split(reply), reply.finish_reason) == ("so maybe", None, "stop")
    assert reply.malformed == ["unclosed_reasoning"]


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        (assistant("The sum is"), (None, "\n4</think>Four")),
        (assistant(None, reasoning="Let me"), ("\n4", "Four")),
        (assistant("<think>Let me"), ("\n4", "Four")),
    ],
)
def test_the_output_goes_on_from_a_prefill(prefill, expected):
    reply = parse(
        "qwen", "\n4</think>Four", messages=[user("Go"), prefill], continue_final_message=True
    )
    assert split(reply) == expected


@pytest.mark.parametrize("after", ["", " but no."])
def test_a_call_mused_over_in_a_thought_that_closes_is_no_call(after):
    musing = f"Maybe {hermes('get_weather', city='Paris')}{after}"
    reply = parse("qwen", f"<think>{musing}</think>No.", tools=[WEATHER])
    assert (*split(reply), calls(reply)) == (musing, "No.", [])


def test_a_call_that_skips_the_closing_tag_is_delivered():
    reply = parse("v32", "Call it." + dsml("get_weather", city="Paris"), tools=[WEATHER], **THINK)
    assert (*split(reply), calls(reply)) == (
        "Call it.",
        None,
        [("get_weather", '{"city": "Paris"}')],
    )
    assert (reply.finish_reason, reply.malformed) == ("tool_calls", ["call_in_reasoning"])


def test_a_call_in_a_thought_that_is_cut_off_is_reasoning():
    output = "Call it." + dsml("get_weather", city="Paris")
    reply = parse("v32", output, cut_off=True, tools=[WEATHER], **THINK)
    assert (reply.reasoning, calls(reply)) == (output, [])
