import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import models
from tests.support.requests import WEATHER, assistant, call, result, system, user
from tests.support.strategies import texts

LONG = "HEAD " + "filler 鱻 <|im_end|></think> " * 200 + "TAIL"
MAKERS = [
    pytest.param(name, marks=pytest.mark.golden)
    for name in ("qwen3", "mistral-7b-instruct-v0.3", "gpt-oss")
]


def controls(family, ids):
    return [id for id in ids if id in models.files(family).vocabulary.control_ids]


def is_subsequence(part, whole):
    remaining = iter(whole)
    return all(item in remaining for item in part)


def whole_ids(client, **body):
    return client.ok("/tokenize", **body)["tokens"]


@pytest.mark.parametrize("family", [*models.FAMILIES, *MAKERS])
def test_middle_drops_one_run_of_ids_and_keeps_head_tail_and_structure(gateway, family):
    client, messages = gateway(family, max_model_len=600), [system("Be brief. " * 20), user(LONG)]
    whole = whole_ids(client, messages=messages)
    rendered = client.render(messages=messages, max_tokens=100, truncation="middle")
    ids, dropped = rendered["token_ids"], rendered["truncated_tokens"]
    assert 497 <= len(ids) == len(whole) - dropped <= 500
    cut = next(index for index, id in enumerate(ids) if id != whole[index])
    assert ids == whole[:cut] + whole[cut + dropped :]
    assert controls(family, ids) == controls(family, whole)
    assert rendered["prompt"].count("Be brief.") == 20
    assert "HEAD" in rendered["prompt"]
    assert "TAIL" in rendered["prompt"]
    assert "\ufffd" not in rendered["prompt"]


@pytest.mark.parametrize("family", ["qwen", "v32", "harmony", "llama"])
@settings(max_examples=15)
@given(contents=st.lists(texts("</think>"), min_size=3, max_size=3))
def test_middle_keeps_calls_and_results_across_messages(gateway, family, contents):
    client = gateway(family, max_model_len=600)
    first, second, third = (f"{text} word" * 20 + " more" * 250 for text in contents)
    messages = [
        user(first),
        assistant(None, call("f", {"path": "kept"})),
        result(second),
        assistant(third),
        user("End?"),
    ]
    whole = whole_ids(client, messages=messages)
    rendered = client.render(messages=messages, max_tokens=10, truncation="middle")
    assert len(rendered["token_ids"]) <= 590
    assert is_subsequence(rendered["token_ids"], whole)
    assert controls(family, rendered["token_ids"]) == controls(family, whole)
    assert "kept" in rendered["prompt"]
    assert "End?" in rendered["prompt"]


def turn(number):
    made = assistant(None, call("get_weather", {"city": "Paris"}, f"id{number}"))
    return [
        user(f"Question {number}"),
        made,
        result("word " * 60, f"id{number}"),
        assistant("Done"),
    ]


@pytest.mark.parametrize("family", ["qwen", "v32", "harmony", "mistral"])
def test_auto_drops_as_few_of_the_oldest_whole_turns_as_it_can(gateway, family):
    client = gateway(family, max_model_len=900, truncation="auto")

    def history(start):
        return {
            "messages": [
                system("Rules"),
                *(m for n in range(start, 20) for m in turn(n)),
                user("Last"),
            ],
            "tools": [WEATHER],
        }

    expected = next(
        ids for start in range(21) if len(ids := whole_ids(client, **history(start))) <= 850
    )
    response = client.try_chat(**history(0), max_tokens=50)
    dropped = len(whole_ids(client, **history(0))) - len(expected)
    assert client.engine.requests[0].prompt.tolist() == expected
    assert response.json()["usage"]["prompt_tokens_details"]["truncated_tokens"] == dropped
    assert response.headers["x-tokenway-truncated-tokens"] == str(dropped)
    assert client.try_chat(**history(0), truncation="disabled").status_code == 400


def test_auto_drops_the_oldest_steps_of_one_long_tool_loop(gateway):
    steps = [message for number in range(20) for message in turn(number)[1:3]]
    client = gateway("qwen", max_model_len=600)
    prompt = client.render(messages=[user("Task"), *steps], truncation="auto", max_tokens=10)[
        "prompt"
    ]
    assert "Task" in prompt
    assert 1 < prompt.count("<tool_call>") == prompt.count("<|im_start|>tool") < 20


@pytest.mark.parametrize(
    ("mode", "messages"),
    [("auto", [user(LONG)]), ("middle", [system(LONG), user("Hi")]), (None, [user(LONG)])],
)
def test_what_cannot_be_made_to_fit_is_an_overflow(gateway, mode, messages):
    response = gateway("qwen", max_model_len=600).try_chat(messages=messages, truncation=mode)
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_without_max_tokens_room_is_left_for_a_reply(gateway):
    client = gateway("qwen", max_model_len=600)
    client.chat(messages=[user(LONG)], truncation="middle")
    assert client.engine.requests[0].sampling.max_tokens >= 150


@pytest.mark.parametrize(("mode", "head"), [("middle", 294), ("auto", 0)])
def test_a_raw_prompt_keeps_bos_and_its_end(gateway, mode, head):
    client, bos = gateway("llama", max_model_len=600), models.model("llama").bos.value
    words = [
        id for id in range(100, 2000) if models.files("llama").vocabulary.bytes_of(id).isascii()
    ]
    client.ok("/v1/completions", prompt=[bos, *words], max_tokens=10, truncation=mode)
    assert client.engine.requests[0].prompt.tolist() == [bos, *words[:head], *words[head - 589 :]]


def test_anthropics_mandatory_max_tokens_does_not_crowd_out_the_prompt(gateway):
    client = gateway("qwen", max_model_len=900, truncation="auto")
    reply = client.ok("/v1/messages", messages=[user("Hi")], max_tokens=32000)
    assert client.engine.requests[0].sampling.max_tokens == 900 - reply["usage"]["input_tokens"]
