"""One gateway with several models from a file, in front of stand-in replicas."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import models
from tests.support.gateway import serve_config, wait_for
from tests.support.replica import FakeReplica
from tests.support.requests import assistant, user


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = Path(shutil.copytree(models.folder("llama"), folder / "base"))
    (base / "chat_template.jinja").unlink()
    with ExitStack() as running:
        qwen = running.enter_context(FakeReplica("qwen", "From qwen."))
        llama = running.enter_context(FakeReplica("llama", "From llama."))
        qwen.adapters = ["sql"]
        entries = [
            {
                "model": models.folder("qwen"),
                "served_model_name": ["coder", "claude-*", "opus[1m]"],
                "upstream": qwen.url,
                "default_chat_template_kwargs": {"enable_thinking": False},
                "override_generation_config": {"temperature": 0.2, "max_new_tokens": 99},
                "replay": True,
            },
            {
                "model": models.folder("llama"),
                "served_model_name": "claude-x",
                "upstream": llama.url,
            },
            {"model": str(base), "served_model_name": "base", "upstream": llama.url},
        ]
        config = {"health_interval": 0.1, "models": entries}
        client = running.enter_context(serve_config(folder / "config.yaml", config)).wait().client
        wait_for(lambda: client.metric("tokenway_model_available") == 3)
        yield client, qwen, llama


def answer(client, model):
    reply = client.chat(model=model)
    return reply["model"], reply["choices"][0]["message"]["content"]


def test_a_name_wins_over_a_pattern_and_no_name_is_no_model(served):
    client, *_ = served
    for name in ("coder", "claude-sonnet-5", "opus[1m]"):
        assert answer(client, name) == ("coder", "From qwen.")
    assert answer(client, "claude-x") == ("claude-x", "From llama.")
    assert client.try_chat(model=None).status_code == 400
    response = client.try_chat(model="opus1")
    assert (response.status_code, "'coder', 'claude-x', 'base'" in response.text) == (404, True)
    names = [model.id for model in client.openai.models.list()]
    assert names == ["coder", "opus[1m]", "claude-x", "base", "sql"]


def test_each_model_has_its_own_defaults_and_a_request_wins_over_them(served):
    client, qwen, llama = served

    def sampled(replica, **fields):
        client.chat(**fields)
        params = replica.requests[-1]["sampling_params"]
        return params["temperature"], params["top_p"], params["max_tokens"]

    assert sampled(qwen, model="coder") == sampled(qwen, model="sql") == (0.2, 0.95, 99)
    assert sampled(qwen, model="coder", temperature=1, max_tokens=5) == (1, 0.95, 5)
    assert sampled(llama, model="claude-x")[0] == 0.6


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"chat_template_kwargs": {"other": 1}}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, True),
        ({"thinking": {"type": "enabled"}}, True),
    ],
)
def test_any_spelling_in_a_request_wins_over_a_default_thinking_switch(served, fields, thinks):
    prompt = served[0].render(model="coder", **fields)["prompt"]
    assert ("</think>" not in prompt) == thinks


def test_a_model_without_a_template_completes_text_and_says_how_to_chat(served):
    client, *_ = served
    assert (
        client.ok("/v1/completions", model="base", prompt="a")["choices"][0]["text"]
        == "From llama."
    )
    for path, body in {
        "/v1/chat/completions": {"messages": [user("Hi")]},
        "/v1/messages": {"messages": [user("Hi")], "max_tokens": 5},
        "/v1/responses": {"input": "Hi"},
    }.items():
        response = client.post(path, model="base", **body)
        assert (response.status_code, "--chat-template" in response.text) == (400, True)


def test_a_turn_of_one_adapter_is_neither_replayed_nor_cached_for_another(served):
    client, qwen, _ = served
    client.chat(model="sql", messages=[user("Whose?")])
    messages = [user("Whose?"), assistant("From qwen."), user("Again")]

    def further_turn(model):
        reply = client.chat(model=model, messages=messages, replay="append_only")
        details = reply["usage"]["prompt_tokens_details"]
        return bool(details.get("replayed_tokens")), qwen.requests[-1].get("cache_salt")

    (base_replays, base_salt), (replays, salt) = further_turn("coder"), further_turn("sql")
    assert (base_replays, replays, base_salt == salt) == (False, True, False)


def test_a_model_that_is_down_leaves_the_others_and_health_fails_only_with_the_last(served):
    client, qwen, llama = served
    try:
        qwen.is_dead = True
        wait_for(lambda: client.metric('tokenway_model_available{model="coder"}') == 0)
        assert [client.try_chat(model=name).status_code for name in ("coder", "sql")] == [503, 503]
        assert (answer(client, "claude-x")[1], client.status("/health")) == ("From llama.", 200)
        llama.is_dead = True
        wait_for(lambda: client.status("/health") == 503)
        assert client.status("/live") == 200
    finally:
        qwen.is_dead = llama.is_dead = False
        wait_for(lambda: client.metric("tokenway_model_available") == 3)
