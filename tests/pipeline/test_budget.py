import pytest

from tests.support import models
from tests.support.replies import answer
from tests.support.requests import THINK, WEATHER, schema_format
from tokenway.core.grammar import Thought

THOUGHT = " on" * 100


@pytest.mark.parametrize("chunks", [None, [5] * 99])
@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("v32", "", "</think>"),
        ("qwen", "<think>", "\n</think>\n\n"),
        (
            "harmony",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_thought_over_budget_is_closed_and_an_answer_follows(
    gateway, family, opening, closing, chunks
):
    client = gateway(family)
    client.engine.play(opening + THOUGHT, "Six", chunks=chunks)
    got = answer(
        client,
        thinking_token_budget=8,
        max_tokens=50,
        return_token_ids=True,
        logprobs=True,
        **THINK,
    )
    assert (got["reasoning"], got["content"], got["finish_reason"]) == (" on" * 8, "Six", "stop")
    ids, forced = got["token_ids"], got["forced_token_indices"]
    assert [ids[index] for index in forced] == models.encode(family, closing)
    assert [got["logprobs"]["content"][index]["logprob"] for index in forced] == [0] * len(forced)
    assert got["usage"]["completion_tokens"] == len(ids)
    assert got["usage"]["completion_tokens_details"]["reasoning_tokens"] == 8

    first, second = client.engine.requests[:2]
    assert second.prompt.tolist() == first.prompt.tolist() + ids[: forced[-1] + 1]
    assert second.sampling.max_tokens == 50 - forced[-1] - 1
    assert got["usage"]["prompt_tokens"] == len(first.prompt)


def test_a_thought_within_budget_is_left_alone(gateway):
    got = answer(gateway("v32", "a b</think>" + THOUGHT), thinking_token_budget=8, **THINK)
    assert (got["content"], "forced_token_indices" in got) == (THOUGHT, False)


def test_a_budget_of_nothing_closes_the_thought_in_the_prompt(gateway):
    got = answer(gateway("v32", "Six"), thinking_token_budget=0, **THINK)
    assert (got["reasoning"], got["content"], got["forced_token_indices"]) == (None, "Six", [0])


@pytest.mark.parametrize("max_tokens", [8, 9])
def test_forced_tokens_count_against_max_tokens(gateway, max_tokens):
    got = answer(gateway("v32", THOUGHT), thinking_token_budget=8, max_tokens=max_tokens, **THINK)
    assert (got["finish_reason"], got["usage"]["completion_tokens"], got["content"]) == (
        "length",
        max_tokens,
        None,
    )


def test_a_budget_does_not_cut_a_character_in_half(gateway):
    assert (
        answer(gateway("v32", "🦉" * 9, "Six"), thinking_token_budget=1, **THINK)["reasoning"]
        == "🦉"
    )


def test_with_tools_harmony_may_still_call_but_not_think_on(gateway):
    analysis = "<|channel|>analysis<|message|>" + THOUGHT
    call = "<|channel|>commentary to=functions.get_weather<|message|>{}"
    fields = {"thinking_token_budget": 2, "tools": [WEATHER]}
    assert answer(gateway("harmony", analysis, call), **fields)["calls"] == [("get_weather", "{}")]
    got = answer(gateway("harmony", analysis, analysis, "Six"), **fields)
    assert (got["reasoning"], got["content"]) == (" on on", "Six")


def test_after_the_closing_the_grammar_binds_at_once(gateway):
    client = gateway("v32", THOUGHT, "{}")
    client.chat(thinking_token_budget=2, **THINK, **schema_format({"type": "object"}))
    first, second = (request.grammar for request in client.engine.requests)
    assert first.items == (Thought("</think>"), second)
    assert second.items[-1].schema["type"] == "object"


def test_hiding_reasoning_changes_nothing_but_the_reply(gateway):
    client = gateway("v32", "hm</think>Six")
    shown, hidden = (
        answer(client, include_reasoning=flag, return_token_ids=True, **THINK)
        for flag in (True, False)
    )
    assert hidden == shown | {"reasoning": None} != shown
    assert len({(r.prompt.tobytes(), r.sampling) for r in client.engine.requests}) == 1
