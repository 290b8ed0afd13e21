"""Replicas as a trainer runs them, on both frontends of this vLLM and of the one before."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import pytest
from uv import find_uv_bin

from tests.support import models, outside
from tests.support.gateway import NAME, Process, free_port, in_thread, wait_for
from tests.support.replies import joined
from tests.support.requests import assistant, schema_format, user
from tests.support.steps import noted_steps
from tests.support.vllm import START_METHOD, VLLM, Script, vllm_server

pytestmark = pytest.mark.vllm

OLDEST = "0.35.0"
TEXT = "One two three four five six seven eight nine ten."
BLOCK = 32
FLAGS = [
    *("--data-parallel-size", 2, "--block-size", BLOCK),
    *("--return-sampling-mask", "--logprobs-mode", "processed_logprobs"),
]
ASK = {"seed": 1, "top_k": 20}


@cache
def oldest_vllm():
    """A folder with that wheel alone. It runs on the libraries that today's release has."""
    folder = outside.INSTALLS / f"vllm-{OLDEST}"
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps"]
    outside.check(*install, "--target", folder, f"vllm=={OLDEST}")
    return str(folder)


def start(release, script, *, rust):
    variables = {"VLLM_SERVER_DEV_MODE": "1"}
    if release != OLDEST:
        return vllm_server(models.SMOL, script, *FLAGS, rust=rust, environment=variables)
    port = free_port()
    variables |= {"PYTHONPATH": oldest_vllm(), "VLLM_USE_RUST_FRONTEND": str(int(rust))}
    command = [*VLLM, "serve", models.SMOL, "--host", "127.0.0.1", "--port", port, *FLAGS]
    command += ["--served-model-name", NAME, "--enable-scale-out", "--enable-prompt-tokens-details"]
    return Process(command, port, script.environment | variables | {START_METHOD: "fork"})


@pytest.fixture(
    scope="module",
    params=[
        ("today's", "Python"),
        ("today's", "Rust"),
        (OLDEST, "Python"),
        pytest.param((OLDEST, "Rust"), marks=pytest.mark.external),
    ],
    ids=" ".join,
)
def stack(request):
    release, frontend = request.param
    script = Script()
    script.play({1: TEXT, 2: '{"n": 7}', 3: TEXT * 25}, resume=True, steps_per_second=100)
    with start(release, script, rust=frontend == "Rust") as replica:
        version = replica.wait().client.http.get("/version").json()["version"]
        assert (version == OLDEST) == (release == OLDEST)
        with in_thread(models.SMOL, upstream=[replica.client.url], health_interval=0.3) as client:
            wait_for(lambda: client.status("/health") == 200, 30)
            yield client, replica.client


def test_it_answers_streams_scores_and_keeps_to_a_schema(stack):
    client, _ = stack
    assert joined(client.chunks(**ASK))["choices"][0]["content"] == TEXT
    schema = schema_format({"type": "object", "properties": {"n": {"type": "integer"}}})
    assert client.chat(seed=2, top_k=20, **schema)["choices"][0]["message"]["content"] == '{"n": 7}'
    reply = client.ok("/v1/completions", prompt=[5, 6, 7], echo=True, logprobs=1, **ASK)
    assert reply["choices"][0]["logprobs"]["token_logprobs"][:4] == [None, -0.5, -0.5, -0.5]


def test_each_turn_finds_all_of_the_last_in_its_ranks_cache(stack):
    client, _ = stack
    history, cached, sizes = [], [], [0]
    for _ in range(5):
        history.append(user("Rivers flow. " * 50))
        usage = client.chat(messages=history, **ASK)["usage"]
        history.append(assistant(TEXT))
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
        sizes.append(usage["prompt_tokens"] // BLOCK * BLOCK)
    assert all(found >= size for found, size in zip(cached, sizes, strict=False)), (cached, sizes)


def test_conversations_spread_over_the_ranks(stack):
    client, replica = stack

    def prompt_tokens():
        series = re.findall(
            r'^vllm:prompt_tokens_total{.*engine="(\d)".*} (.*)',
            replica.http.get("/metrics").text,
            re.M,
        )
        return [float(value) for _, value in sorted(series)]

    before = prompt_tokens()
    for number in range(12):
        client.chat(messages=[user(f"{number}. " + "Rivers flow. " * 300)], max_tokens=1, **ASK)
    wait_for(lambda: min(a - b for a, b in zip(prompt_tokens(), before, strict=True)) > 2500)


def set_version(replica, version):
    replica.http.post("/update_weight_version", json={"new_version": version}).raise_for_status()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stream": True},
        {"stream": True, "logit_bias": {"5": 1}},
        {"max_tokens": 3, "logit_bias": {"5": 1}},
        {"prompt_logprobs": 1},
    ],
    ids=["buffered", "streamed", "biased", "biased and cut off", "scored"],
)
def test_the_last_token_comes_with_the_version_of_the_weights(stack, fields):
    client, replica = stack
    set_version(replica, "step-7")
    with noted_steps() as steps:
        assert client.try_chat(logprobs=True, **ASK, **fields).status_code == 200
    count = sum(len(step.token_ids) for step in steps)
    assert steps[-1].token_ids
    assert steps[-1].weight_versions == [("step-7", 0, count)]


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_change_of_weights_in_a_pause_leaves_no_token_without_its_version(stack, mode):
    client, replica = stack
    set_version(replica, "old")
    with ThreadPoolExecutor() as threads, noted_steps() as steps:
        stream = threads.submit(client.chunks, seed=3, top_k=20, logprobs=True)
        wait_for(lambda: steps)
        replica.http.post(f"/pause?mode={mode}").raise_for_status()
        set_version(replica, "new")
        replica.http.post("/resume").raise_for_status()
        count = joined(stream.result())["usage"]["completion_tokens"]
    spans = [span for step in steps for span in step.weight_versions or ()]
    assert [span.version for span in spans] == ["old", "new"]
    assert sum(span.end - span.start for span in spans) == count


def test_a_request_under_which_two_replicas_got_sigterm_is_taken_when_one_is_back():
    request = {"seed": 1, "logprobs": True}  # With logprobs, every token is a noted step.
    scripts = [Script(), Script()]
    for script in scripts:
        script.play({1: TEXT * 200}, resume=True, steps_per_second=20)
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(vllm_server(models.SMOL, script, rust=rust))
            for script, rust in zip(scripts, (False, True), strict=True)
        ]
        upstream = [replica.wait().client.url for replica in replicas]
        client = stack.enter_context(in_thread(models.SMOL, upstream=upstream, health_interval=0.3))
        wait_for(
            lambda: all(
                r["healthy"] for r in client.http.get("/status").json()["models"][0]["replicas"]
            )
        )
        with ThreadPoolExecutor() as threads, noted_steps() as steps:
            stream, left = threads.submit(client.try_chat, **request, stream=True), [0, 1]
            while left:
                (busy,) = wait_for(lambda: [place for place in left if scripts[place].running()])
                left.remove(busy)
                # Before any token, or after as many both times, it would look like a killer.
                enough = 2 * len(steps) + 8
                wait_for(lambda enough=enough: len(steps) > enough, 30)
                replicas[busy].popen.terminate()
            assert "2 replicas were lost" in stream.result().text
        replicas[1].popen.wait(60)
        scripts[1].play({1: TEXT})
        port = replicas[1].client.port
        stack.enter_context(vllm_server(models.SMOL, scripts[1], rust=True, port=port)).wait()
        wait_for(lambda: client.try_chat(**request).status_code == 200, 30)
