import pytest

import tokenway
from tests.support import models
from tests.support.requests import THINK, assistant, call, dsml, result, schema_format, system, user

BOS, EOS = models.FAMILIES["v32"][:2]


def prompt(family, *messages, strict=False, **fields):
    return (
        models.chat_format(family, strict)
        .render({"messages": list(messages), **fields})
        .prompt.removeprefix(BOS)
    )


def test_reasoning_is_kept_within_the_current_turn_only():
    loop = [user("Go"), assistant("", call("f", {"n": 1}), reasoning="why"), result("ok")]
    step = (
        f"{dsml('f', n=1)}{EOS}\n\n<function_results>\n<result>ok</result>\n</function_results>\n\n"
    )
    assert (
        prompt("v32", *loop, **THINK)
        == f"<｜User｜>Go<｜Assistant｜><think>why</think>{step}<think>"
    )
    assert prompt("v32", *loop, assistant("Done"), user("More"), **THINK) == (
        f"<｜User｜>Go<｜Assistant｜></think>{step}</think>Done{EOS}<｜User｜>More<｜Assistant｜><think>"
    )


def test_a_late_note_comes_before_the_opener():
    assert (
        prompt("v32", user("Go"), system("Use metric"), **THINK)
        == "<｜User｜>Go\n\nUse metric<｜Assistant｜><think>"
    )


@pytest.mark.parametrize("family", ["v32", "v4"])
def test_developer_beside_a_user_is_a_system_message(family):
    developer = {"role": "developer", "content": "Be brief."}
    assert prompt(family, developer, user("Hi"), **THINK) == prompt(
        family, system("Be brief."), user("Hi"), **THINK
    )


def test_a_thought_inside_the_content_is_reasoning():
    def loop(made):
        return prompt("v32", user("Go"), made, result("ok"), **THINK)

    assert loop(assistant("<think>why</think>Now", call("f", {}))) == loop(
        assistant("Now", call("f", {}), reasoning="why")
    )


def test_a_thought_can_be_continued():
    text = prompt(
        "v32", user("Go"), assistant(None, reasoning="First,"), continue_final_message=True, **THINK
    )
    assert text == "<｜User｜>Go<｜Assistant｜><think>First,"


def test_the_schema_is_shown_to_the_model():
    text = prompt("v32", user("Go"), **schema_format({"type": "object"}))
    assert 'schema to reply:\n{"type": "object"}<｜User｜>' in text


@pytest.mark.parametrize(
    ("results", "cause"), [(0, None), (1, "needs a result"), (3, "more tool results than calls")]
)
def test_results_must_match_the_calls(results, cause):
    history = [
        user("Go"),
        assistant(None, call("f", {}, "a"), call("f", {}, "b")),
        *[result("x", "a")] * results,
    ]
    if cause is None:
        assert prompt("v32", *history, strict=True).endswith(f"{EOS}<｜Assistant｜></think>")
    else:
        with pytest.raises(tokenway.InvalidRequest, match=cause):
            prompt("v32", *history, strict=True)


@pytest.mark.parametrize(
    ("effort", "start"),
    [
        ("low", "<｜User｜>"),
        ("medium", "Reasoning Effort: Absolute"),
        ("xhigh", "Reasoning Effort: Absolute"),
        ("max", "Reasoning Effort: Beyond"),
    ],
)
def test_v4_reads_each_effort_as_its_makers_library_does(effort, start):
    assert prompt("v4", user("Go"), reasoning_effort=effort).startswith(start)
