"""Official vLLM, in process and as an upstream with either frontend."""

import asyncio
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import aiohttp
import pytest

from tests.support import models
from tests.support.gateway import NAME, Client, Process, events_of, serve, wait_for
from tests.support.replies import joined, summary
from tests.support.requests import THINK, WEATHER, dsml, schema_format, user
from tests.support.vllm import NEW_FLAG, Script, adapter_folder, gateway_with_vllm, vllm_server

pytestmark = pytest.mark.vllm

MODEL = "deepseek-v3.2"
NUMBER = schema_format(
    {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
)
SEEDS = count(100, 10)


class Stack(NamedTuple):
    gateway: Process
    script: Script
    kind: str

    @property
    def client(self) -> Client:
        return self.gateway.client

    def play(self, *scripts, **options):
        """Returns a new seed, which plays the first script; the next seed plays the second."""
        seed = next(SEEDS)
        self.script.play(dict(enumerate(scripts, seed)), **options)
        return seed


@pytest.fixture(
    scope="module", params=["in process", "untested release", "Python frontend", "Rust frontend"]
)
def stack(request):
    is_newer = request.param == "untested release"
    script = Script().as_newer_release() if is_newer else Script()
    flags = [NEW_FLAG if is_newer else "--block-size", "32"]
    flags += ["--enable-lora", "--lora-modules", f"sql={adapter_folder()}"]
    with ExitStack() as processes:
        if "frontend" not in request.param:
            gateway = gateway_with_vllm(MODEL, script, *flags)
        else:
            rust = request.param == "Rust frontend"
            replica = processes.enter_context(vllm_server(MODEL, script, *flags, rust=rust))
            gateway = serve(MODEL, "--upstream", replica.client.url, "--health-interval", 1)
        yield Stack(processes.enter_context(gateway).wait(), script, request.param)


def test_an_adapter_is_served_by_its_name_and_has_a_prefix_cache_of_its_own(stack):
    cards = stack.client.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [(NAME, None), ("sql", NAME)]

    def ask(model, **fields):
        seed = stack.play("Hello.")
        reply = stack.client.chat(
            model=model, messages=[user("Rivers. " * 90)], seed=seed, **fields
        )
        (added,) = stack.script.added(seed)
        is_cached = bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        return reply["model"], added["lora"], is_cached

    assert [ask(NAME), ask("sql"), ask("sql")] == [
        (NAME, None, False),
        ("sql", "sql", False),
        ("sql", "sql", True),
    ]
    assert ask("sql", logit_bias={"5": 1})[:2] == ("sql", "sql")


def test_bad_words_and_allowed_ids_reach_the_engine_within_its_limits(stack):
    for extra in ({}, {"logit_bias": {"5": 2.0}}):
        seed = stack.play("Hello")
        stack.client.chat(seed=seed, bad_words=["river"], allowed_token_ids=[1, 5], **extra)
        (added,) = stack.script.added(seed)
        assert added["sampling_params"]["allowed_token_ids"] == [1, 5]
        assert added["sampling_params"]["_bad_words_token_ids"] == [
            models.encode(MODEL, text) for text in ("river", " river")
        ]
    for field, value in [
        ("allowed_token_ids", list(range(1025))),
        ("bad_words", [f"w{n}" for n in range(65)]),
        ("bad_words", ["1 " * 500]),
    ]:
        assert stack.client.try_chat(**{field: value}).json()["error"]["param"] == field


def test_structured_outputs_bind_after_the_reasoning(stack):
    wanted = {"structured_outputs": {"choice": ["good", "bad"]}, "top_p": 0, **THINK}
    reply = stack.client.chat(seed=stack.play("Not fine.</think>bad"), prompt_logprobs=1, **wanted)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Not fine.", "bad")
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert stack.client.try_chat(seed=stack.play("Hm.</think>fine"), **wanted).status_code != 200


def test_the_engine_gets_the_rendered_ids_with_one_bos_and_every_value(stack):
    values = {
        "min_tokens": 1,
        "top_k": 7,
        "min_p": 0.125,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "repetition_penalty": 1.5,
        "temperature": 0.5,
        "max_tokens": 9,
    }
    for extra in ({}, {"logit_bias": {"5": 2.0}}):
        seed = stack.play("Hello there")
        reply = stack.client.chat(
            seed=seed, cache_salt="s", priority=3, logprobs=True, top_logprobs=2, **values, **extra
        )
        (added,) = stack.script.added(seed)
        assert added["prompt_token_ids"] == stack.client.render()["token_ids"]
        assert (added["prompt_token_ids"][0], added["prompt_token_ids"].count(0)) == (0, 1)
        assert {name: added["sampling_params"][name] for name in values | extra} == values | extra
        assert added["sampling_params"]["top_p"] == pytest.approx(0.95)
        assert (added["cache_salt"], added["priority"]) == ("s", 3)
        entries = reply["choices"][0]["logprobs"]["content"]
        assert [entry["token"] for entry in entries[:2]] == ["Hello", " there"]
        assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.5, -1.5]


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_streamed_and_buffered_choices_agree(stack, tokens_per_step):
    seed = stack.play(
        "hm 🦉</think>On it." + dsml("get_weather", city="Paris"),
        "no</think>Six",
        tokens_per_step=tokens_per_step,
    )
    request = {"seed": seed, "n": 2, "tools": [WEATHER], "logprobs": True, **THINK}
    first, second = whole = summary(stack.client.chat(**request))["choices"]
    assert joined(stack.client.chunks(**request))["choices"] == whole
    assert (first["reasoning"], first["calls"]) == ("hm 🦉", [("get_weather", '{"city": "Paris"}')])
    assert (second["content"], second["finish_reason"]) == ("Six", "stop")


def test_cached_tokens_are_reported_in_blocks_of_the_size_given_to_vllm(stack):
    def cached(salt):
        usage = stack.client.chat(messages=[user("word " * 110)], max_tokens=2, cache_salt=salt)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 96, 0]


def test_prompt_logprobs_come_back(stack):
    reply = stack.client.ok(
        "/v1/completions", prompt=[0, 671, 12334], echo=True, logprobs=1, max_tokens=0
    )
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -0.5, -0.5]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        (NUMBER, '{"n": 1}', '{"n": "one"}'),
        ({"tools": [WEATHER], "tool_choice": "required"}, dsml("get_weather", city="Paris"), "No."),
    ],
    ids=["schema", "required"],
)
def test_the_grammar_accepts_free_reasoning_and_then_only_what_is_valid(stack, fields, good, bad):
    seed = stack.play(f"not JSON {{</think>{good}", f"not JSON {{</think>{bad}")
    (choice,) = summary(stack.client.chat(seed=seed, **fields, **THINK))["choices"]
    assert choice["reasoning"] == "not JSON {"
    assert choice["content"] == good or choice["calls"]
    assert stack.client.try_chat(seed=seed + 1, **fields, **THINK).status_code == 500
    assert stack.script.finish_reason(stack.script.added(seed + 1)[0]) == "error"


def test_a_pattern_that_vllm_cannot_compile_is_a_400_even_for_a_stream(stack):
    response = stack.client.try_chat(stream=True, structured_outputs={"regex": "("})
    assert response.status_code == 400


def test_the_log_says_when_only_the_public_interface_is_used(stack):
    said = "only its public AsyncLLM.generate" in stack.gateway.log
    assert said == (stack.kind == "untested release")


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, 400),
        ({"logit_bias": dict.fromkeys(range(1024), 1)}, 200),
        ({"stop_token_ids": list(range(2, 202))}, 400),
        ({"stop_token_ids": list(range(2, 130)), "ignore_eos": True, "min_tokens": 1}, 400),
        ({"stop_token_ids": list(range(2, 129)), "ignore_eos": True, "min_tokens": 1}, 200),
        ({"min_tokens": 2**31 - 1}, 200),
        ({"top_p": 1e-300, "temperature": 1e-300, "min_p": 1e-300}, 200),
        ({"top_p": 1e-300, "top_k": 2**31 - 1, "seed": -(2**63), "priority": -(2**31)}, 200),
        ({"cache_salt": "a/b@" + "x" * 200}, 200),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_no_sampling_value_kills_the_engine(stack, fields, status):
    stack.play()
    assert stack.client.try_chat(**{"max_tokens": 2, **fields}).status_code == status
    assert stack.client.try_chat(max_tokens=2).status_code == 200


def test_the_thinking_budget_needs_no_engine_set_up(stack):
    seed = stack.play(" on" * 999, steps_per_second=200)
    reply = stack.client.chat(
        seed=seed, thinking_token_budget=8, max_tokens=200, stop=" on on", **THINK
    )
    first, second = stack.script.added(seed)
    assert second["prompt_token_ids"] == first["prompt_token_ids"] + models.encode(
        MODEL, " on" * 8 + "</think>"
    )
    assert reply["choices"][0]["message"]["reasoning"] == " on" * 8
    wait_for(
        lambda: [stack.script.finish_reason(added) for added in (first, second)] == ["abort"] * 2
    )


def test_a_thousand_clients_that_leave_leave_nothing_running(stack):
    seed = stack.play(steps_per_second=10)

    async def leave(http, number):
        body = {"messages": [user(str(number))], "seed": seed, "stream": bool(number % 2)}
        async with http.post(f"{stack.client.url}/v1/chat/completions", json=body) as response:
            return response.status, (await response.read())[-300:]

    async def crowd():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            clients = [asyncio.create_task(leave(http, number)) for number in range(1000)]
            async with asyncio.timeout(90):
                while len(stack.script.added(seed)) < 1000:
                    ended, _ = await asyncio.wait(clients, timeout=0.5)
                    assert not ended, ended.pop().result()
            for client in clients:
                client.cancel()
            await asyncio.wait(clients)

    asyncio.run(crowd())
    wait_for(lambda: stack.script.running() == 0, 60)
    ids = {added["request_id"] for added in stack.script.added(seed)}
    assert len(ids) == 1000
    assert {r["reason"] for r in stack.script.records("finish") if r["request_id"] in ids} == {
        "abort"
    }
    assert stack.client.metric("tokenway_requests_in_flight") == 0


def test_a_crash_is_an_error_event_and_then_a_failed_probe_or_an_exit(stack):
    """Last, since it kills the engine."""
    in_process = "--engine" in stack.gateway.popen.args
    assert ("vllm:num_requests_running" in stack.client.http.get("/metrics").text) == in_process
    seed = stack.play([100, 101, 102, -1], steps_per_second=10)
    assert (
        events_of(stack.client.try_chat(seed=seed, stream=True))[-1]["error"]["code"]
        == "engine_unavailable"
    )
    if in_process:
        assert stack.gateway.popen.wait(30) == 1
        return
    wait_for(lambda: stack.client.status("/health") == 503, 30)
    assert stack.client.try_chat().status_code == 503
    assert stack.client.status("/live") == 200
