"""The costliest requests at their usual size. benchmarks/limits.py also times them."""

import json

import psutil
import pytest

from tests.support import heavy, vision
from tests.support.gateway import serve
from tests.support.replica import FakeReplica

NEED_LOGPROBS = ("a scored prompt", "logprobs for 128 choices")
KINDS = {name: make for name, make in heavy.REQUESTS.items() if name not in NEED_LOGPROBS}


@pytest.fixture(scope="module")
def server():
    with FakeReplica("v32") as replica:
        replica.context = 160_000
        with serve("v32", "--upstream", replica.url) as process:
            process.wait().client.chat()
            yield process, psutil.Process(process.popen.pid).memory_info().rss, replica


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_served_or_told_of_a_limit_within_a_gigabyte(server, kind):
    process, idle, replica = server
    path, body = KINDS[kind](1)
    with heavy.Watch(process, idle + 10**9, 120) as watch:
        outcome = heavy.send(process.client.port, path, json.dumps(body).encode())
    replica.requests.clear()
    assert outcome.startswith(("200", "400")), outcome
    assert watch.peak - idle < 10**9


@pytest.mark.slow
def test_truncating_the_middle_takes_tens_of_bytes_a_token(server):
    process, _, _ = server
    path, body = heavy.chat("1 " * 2_000_000, truncation="middle")
    before = psutil.Process(process.popen.pid).memory_info().rss
    with heavy.Watch(process, before + 10**9, 120) as watch:
        assert heavy.send(process.client.port, path, json.dumps(body).encode()).startswith("200")
    assert watch.peak - before < 100 * 4_000_000


@pytest.mark.slow
def test_millions_of_bad_values_are_not_each_explained(server):
    process, _, _ = server
    path, body = heavy.chat(logit_bias=dict.fromkeys(range(2_000_000), "x"))
    before = psutil.Process(process.popen.pid).memory_info().rss
    with heavy.Watch(process, before + 10**9, 120) as watch:
        assert heavy.send(process.client.port, path, json.dumps(body).encode()).startswith("400")
    assert watch.peak - before < 300_000_000


def message(response):
    assert response.status_code == 400, response.text[:200]
    return response.json()["error"]["message"]


def test_what_is_repeated_for_each_choice_counts_for_each(gateway):
    client = gateway("qwen", max_request_bytes=1_000_000, max_reply_bytes=1_000_000)
    for fields, flag in (
        ({"prompt": [5] * 10_000}, "--max-request-bytes"),
        ({"prompt": [5], "stop_token_ids": list(range(5000))}, "--max-request-bytes"),
        ({"prompt": [5] * 100, "echo": True, "logprobs": 5}, "--max-reply-bytes"),
    ):
        assert client.post("/v1/completions", **fields).status_code == 200
        assert flag in message(client.post("/v1/completions", n=32, **fields))


def test_an_image_counts_for_each_choice(gateway):
    client, (path, body) = gateway(vision.folder()), heavy.chat(heavy.noise(3_000_000), n=128)
    assert "--max-request-bytes" in message(client.post(path, **body))
    assert client.post(path, **body | {"n": 2}).status_code == 200


def test_a_buffered_reply_that_outgrows_its_limit_ends_and_a_stream_goes_on(gateway):
    client = gateway("qwen", "word " * 500, max_reply_bytes=100_000)
    fields = {"logprobs": True, "top_logprobs": 20}
    assert "--max-reply-bytes" in message(client.try_chat(**fields))
    assert client.engine.running == 0
    assert client.chunks(**fields)[-1]["usage"]["completion_tokens"] > 500
