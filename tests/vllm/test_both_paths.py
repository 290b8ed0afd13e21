"""The engine in our process, on the direct path and on the public one that a newer vLLM gets."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import models, vision
from tests.support.deployment import open_stream
from tests.support.gateway import Process, events_of, free_port, wait_for
from tests.support.requests import assistant, user
from tests.support.vllm import Script, gateway_with_vllm, quick_start, still_running

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

HEALTH_TIMEOUT = 2
PATHS = ["direct", "public"]


def script_for(path):
    return Script().as_newer_release() if path == "public" else Script()


@pytest.fixture(scope="module", params=PATHS)
def server(request):
    script = script_for(request.param)
    flags = ["--data-parallel-size", 2, "--kv-sharing-fast-prefill", "--block-size", 16]
    flags += ["--max-num-batched-tokens", 512, "--max-num-seqs", 32]
    flags += ["--health-timeout", HEALTH_TIMEOUT, "--health-interval", 0.2]
    with gateway_with_vllm(models.SMOL, script, *flags) as gateway:
        yield gateway.wait(), script, request.param


def test_a_conversation_keeps_its_rank_and_conversations_use_both(server):
    gateway, script, _ = server
    script.play(dict.fromkeys(range(8), "Yes."))
    for seed in range(8):
        messages, earlier = [], 0
        for turn in range(4):
            messages.append(user(f"{seed} {turn} " + "river " * 40))
            usage = gateway.client.chat(messages=messages, seed=seed)["usage"]
            if turn:
                assert usage["prompt_tokens_details"]["cached_tokens"] > earlier - 16
            messages.append(assistant("Yes."))
            earlier = usage["prompt_tokens"]
    ranks = [{added["rank"] for added in script.added(seed)} for seed in range(8)]
    assert ({*map(len, ranks)}, set().union(*ranks)) == ({1}, {0, 1})


def test_a_crowd_of_one_conversation_spills_over_to_the_other_rank(server):
    gateway, script, _ = server
    script.play(steps_per_second=10)
    gateway.client.chat(seed=100, n=24, max_tokens=10)
    assert {added["rank"] for n in range(24) for added in script.added(100 + n)} == {0, 1}


def test_prompt_logprobs_that_would_be_wrong_are_refused(server):
    client = server[0].client
    for response in (
        client.try_chat(prompt_logprobs=1),
        client.post("/v1/completions", prompt="A river", echo=True, logprobs=0, max_tokens=0),
    ):
        assert response.status_code == 400
        assert "--kv-sharing-fast-prefill" in response.json()["error"]["message"]
    assert client.try_chat(logprobs=True, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (3000, {"steps_per_second": 2}),
        (400, {"first_step_waits": 1.5 * HEALTH_TIMEOUT}),
        (1, {"first_step_computes": 1.5 * HEALTH_TIMEOUT}),
    ],
    ids=["a prefill in chunks", "a prefill in one step", "a step that compiles or loads"],
)
def test_work_that_outlasts_the_health_timeout_is_no_hang(server, words, options):
    gateway, script, _ = server
    script.play(**options)
    started = time.monotonic()
    gateway.client.chat(messages=[user(f"{words} " + "word " * words)], max_tokens=1)
    assert time.monotonic() - started > HEALTH_TIMEOUT
    assert gateway.client.status("/live") == 200


def test_a_hung_engine_fails_the_probe_and_ends_its_requests(server):
    """Last, since it ends the server. One rank is frozen in a long prefill, or blocks in a step."""
    gateway, script, path = server
    client, is_frozen = gateway.client, path == "direct"
    script.play(first_step_waits=600)
    request = {"messages": [user("lake " * (400 if is_frozen else 1))], "seed": 200}
    with ThreadPoolExecutor() as threads:
        caught = threads.submit(client.try_chat, **request)
        (added,) = wait_for(lambda: script.added(200))
        if is_frozen:
            psutil.Process(added["pid"]).suspend()
        time.sleep(HEALTH_TIMEOUT / 2)
        # A long prompt that comes after the hang is no excuse for it.
        later = threads.submit(
            client.try_chat, messages=[*request["messages"], user("sea " * 400)], stream=True
        )
        wait_for(lambda: client.status("/live") != 200, 30)
        assert caught.result().status_code == 503
        assert "has hung" in caught.result().json()["error"]["message"]
        assert later.result().status_code == 503 or "error" in events_of(later.result())[-1]
    assert gateway.popen.wait(30) == 1
    assert "tokenway: The vLLM engine has hung" in gateway.log
    wait_for(lambda: not still_running(gateway))


@pytest.mark.parametrize("path", PATHS)
def test_the_last_step_says_which_weights_sampled_which_tokens_across_a_pause(path, tmp_path):
    script, output = script_for(path), tmp_path / "steps.json"
    script.play({1: list(range(100, 120)), 2: [100]}, steps_per_second=20)
    script.add_to_path(models.ROOT)
    command = [sys.executable, "-m", "tests.support.engine_steps", output, models.SMOL]
    command += ["--logprobs-mode", "processed_logprobs"]
    with Process(command, 0, **quick_start(script)) as process:
        assert process.popen.wait(200) == 0, process.log
    report = json.loads(output.read_text())
    (*_, last), before = report["plain"], report["before"]
    assert 0 < before < 20
    assert (last["finish"], last["ids"][-1]) == ("stop", 2)
    assert last["versions"] == [["default", 0, before], ["second", before, 21]]
    assert report["scored"][0]["mode"] == "processed_logprobs"
    assert report["scored"][-1]["versions"] == [["second", 0, 2]]
    assert report["alive"]


@pytest.mark.parametrize("path", PATHS)
def test_an_image_is_served_after_a_request_with_it_was_refused(path):
    script = script_for(path)
    script.play(steps_per_second=10)
    folder, red, blue = vision.folder_with_weights(), *map(vision.picture, ("red", "blue"))

    flags = ["--max-num-queued-reqs", 2, "--return-sampling-mask"]
    flags += ["--logprobs-mode", "processed_logprobs"]
    top_k = {"top_k": 5}

    def ask(*pictures, **fields):
        messages = [user([*map(vision.image, pictures)])]
        return gateway.client.try_chat(
            messages=messages, max_tokens=1, **top_k | fields
        ).status_code

    with gateway_with_vllm(folder, script, *flags) as gateway:
        with open_stream(gateway.wait().client, **top_k), open_stream(gateway.client, **top_k):
            assert ask(red) == 429
        wait_for(lambda: not script.running())
        assert ask(red, n=2) == 200
        assert ask(*[blue] * (vision.CONTEXT // vision.IMAGE_TOKENS)) == 400
        assert ask(red, blue, top_k=0) == 400  # Sampling masks need it.
        assert ask(red, blue) == 200
    means = [image["channel_means"] for image in script.records("add")[-1]["images"]]
    assert means == [[1, 0, 0], [0, 0, 1]]


def test_workers_on_a_release_without_the_internals_say_what_to_do(tmp_path):
    script = Script().as_newer_release()
    script.add_to_path(tmp_path)
    (tmp_path / "without_internals.py").write_text(
        "from vllm.v1.engine import utils\n"
        "from tokenway.cli.main import main\n"
        "del utils.bind_engine_zmq_listeners\n"
        "main()\n"
    )
    command = [sys.executable, "-m", "without_internals", "serve", models.SMOL, "--engine", "vllm"]
    command += ["--port", free_port(), "--workers", 2]
    with Process(command, 0, **quick_start(script)) as process:
        assert process.popen.wait(200) == 1
        assert "tokenway: --workers does not work with vLLM 99.0.0: " in process.log
        assert "Leave it out, or run `vllm serve`" in process.log
