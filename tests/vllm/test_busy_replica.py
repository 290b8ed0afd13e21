"""A real replica that is slow, full, paused or frozen. It also tokenises with mistral-common."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.gateway import serve, wait_for
from tests.support.replies import joined
from tests.support.requests import user
from tests.support.vllm import Script, vllm_server

pytestmark = pytest.mark.vllm

TEXT = "One two three four five six seven eight nine ten."
HEALTH_TIMEOUT = 2


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral") / "model"
    shutil.copytree(models.folder("mistral-7b-instruct-v0.3"), folder)
    shutil.copy(folder / "tokenizer.model", folder / "tokenizer.model.v3")
    (folder / "consolidated.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    script = Script()
    script.play({1: TEXT}, resume=True, steps_per_second=8)
    flags = ["--max-num-queued-reqs", 4, "--max-num-batched-tokens", 64, "--max-num-seqs", 8]
    with (
        vllm_server(
            str(folder), script, *flags, environment={"VLLM_SERVER_DEV_MODE": "1"}
        ) as replica,
        serve(
            str(folder),
            *("--upstream", replica.client.url, "--health-timeout", HEALTH_TIMEOUT),
            *("--health-interval", 0.3),
        ) as gateway,
    ):
        replica.wait()
        yield gateway.wait(seconds=30).client, replica, script


def content(chunks):
    return joined(chunks)["choices"][0]["content"]


def test_a_replica_that_reads_control_strings_as_text_is_admitted(stack):
    client, replica, _ = stack
    assert (
        len(replica.client.ok("/tokenize", prompt="[INST]", add_special_tokens=False)["tokens"]) > 1
    )
    assert content(client.chunks(seed=1)) == TEXT


def test_a_prefill_that_outlasts_the_health_timeout_completes(stack):
    client, _, script = stack
    before = len(script.added(1))
    assert content(client.chunks(seed=1, messages=[user("word " * 3000)])) == TEXT
    assert len(script.added(1)) == before + 1


def test_a_full_replica_gives_a_429_and_stays_in_rotation(stack):
    client, _, _ = stack
    with ThreadPoolExecutor(8) as threads:
        responses = [threads.submit(client.try_chat, max_tokens=20) for _ in range(8)]
        while not all(response.done() for response in responses):
            assert client.status("/health") == 200
            time.sleep(0.1)
    assert {response.result().status_code for response in responses} == {200, 429}


@pytest.mark.parametrize("mode", ["keep", "abort", "wait"])
def test_streams_wait_out_a_pause(stack, mode):
    client, replica, script = stack
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(client.chunks, seed=1)]
        wait_for(script.running)
        time.sleep(0.4)
        replica.client.http.post(f"/pause?mode={mode}").raise_for_status()
        streams.append(threads.submit(client.chunks, seed=1))
        time.sleep(2 * HEALTH_TIMEOUT)
        assert (client.status("/health"), streams[1].done()) == (200, False)
        replica.client.http.post("/resume").raise_for_status()
        assert [content(stream.result()) for stream in streams] == [TEXT] * 2


def test_an_engine_that_hangs_behind_a_live_frontend_is_given_up_and_taken_back(stack):
    client, replica, script = stack
    engine = replica.engine_core()
    with ThreadPoolExecutor() as threads:
        response = threads.submit(client.try_chat, max_tokens=100)
        wait_for(script.running)
        engine.suspend()
        try:
            assert response.result(timeout=20).status_code == 503
            assert client.status("/health") == 503
        finally:
            engine.resume()
    wait_for(lambda: client.status("/health") == 200)
