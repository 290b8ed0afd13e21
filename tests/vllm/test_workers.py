"""Two workers share one vLLM engine.

A start takes long. So most tests share a server, which the last of them ends, and those that need
one of their own are opt-in.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import yaml

from tests.support import models
from tests.support.deployment import open_stream
from tests.support.gateway import (
    NAME,
    TOKENWAY,
    Client,
    Process,
    events_of,
    free_port,
    signal_each,
    wait_for,
)
from tests.support.replies import joined
from tests.support.requests import user
from tests.support.vllm import Script, adapter_folder

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

MODEL = "llama-3.1"
TEXT = "One two three four five six seven eight nine ten eleven twelve."
MOST_QUEUED = 4
PATIENCE = 540
"""Seconds, for a start in which four or five processes import vLLM."""


class Server(Process):
    """In a process group of its own, as under a shell."""

    def __init__(self, folder, *entries):
        self.script, self.path, port = Script(), folder / "tokenway.yaml", free_port()
        model = {"model": models.folder(MODEL), "engine": "vllm", "served_model_name": NAME}
        self.config = {"models": [model | entry for entry in entries or [{}]]}
        self.path.write_text(yaml.safe_dump(self.config))
        command = [*TOKENWAY, "serve", "--config", self.path, "--port", port]
        command += ["--api-server-count", 2, "--max-num-queued-reqs", MOST_QUEUED]
        # On a busy machine, an engine needs more than vLLM's five seconds to end by itself.
        environment = self.script.environment | {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "50"}
        super().__init__(command, port, environment, start_new_session=True)

    def clients(self):
        """One for each worker, on a connection that stays open."""
        self.wait(seconds=PATIENCE)
        wait_for(lambda: len(self.workers()) == 2, 200)
        found = {}

        def connect():
            client = Client(self.client.port)
            stream = client.http.get("/live").extensions["network_stream"]
            address = stream.get_extra_info("client_addr")
            (worker,) = (
                w for w in self.workers() if any(c.raddr == address for c in w.net_connections())
            )
            found[worker.pid] = client
            return len(found) == 2

        wait_for(connect, 60)
        return [found[pid] for pid in sorted(found)]

    def has_ended(self):
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in self.family())

    def streams(self, threads):
        """A slow one on each worker, each with its first token sent."""
        self.script.play({1: TEXT}, steps_per_second=4)
        clients, begun = self.clients(), "tokenway_time_to_first_token_seconds_count"
        before = self.client.metric(begun)
        body = {"seed": 1, "stream": True, "stream_options": {"include_usage": True}}
        streams = [threads.submit(client.try_chat, **body) for client in clients]
        wait_for(lambda: self.client.metric(begun) == before + 2)
        return streams


def text_of(stream):
    return joined(events_of(stream.result()))["choices"][0]["content"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    entry = {"lora_modules": {"tuned": adapter_folder()}}
    with Server(tmp_path_factory.mktemp("workers"), entry) as server:
        yield server.wait(seconds=PATIENCE)


def test_each_worker_gets_its_own_replies_and_the_metrics_are_of_both(server):
    server.script.play({2: "From the first.", 3: "From the second."})
    first, second = server.clients()
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda c, seed: c.chat(seed=seed), [first, second], [2, 3]))
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert texts == ["From the first.", "From the second."]
    assert server.engine_core()
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    for client in (first, second):
        wait_for(lambda client=client: client.metric("vllm:request_success_total") == 2)
        assert client.metric("vllm:generation_tokens_total") == tokens
        assert client.metric("tokenway_output_tokens_total") == tokens


def test_both_workers_serve_the_adapter(server):
    server.script.play({4: "Tuned."})
    for client in server.clients():
        client.chat(model="tuned", seed=4)
    assert [record["lora"] for record in server.script.added(4)] == ["tuned", "tuned"]


def test_aborts_reach_the_engine_and_its_gauges_return_to_zero(server):
    server.script.play(steps_per_second=50)
    metric = server.client.metric
    for _ in range(6):  # Which worker records last is a matter of chance.
        with ExitStack() as streams:
            for client in reversed(server.clients()):
                streams.enter_context(open_stream(client))
            wait_for(lambda: metric("vllm:num_requests_running") == 2)
        wait_for(lambda: not server.script.running())
        time.sleep(0.3)  # Workers record their steps every 0.2 s.
        wait_for(lambda: metric("vllm:num_requests_running") == 0)


def test_the_limit_on_queued_requests_is_for_all_workers_together(server):
    server.script.play(steps_per_second=10)
    with ExitStack() as streams:
        for client in [*server.clients(), *server.clients()]:
            streams.enter_context(open_stream(client))
        wait_for(lambda: server.script.running() == MOST_QUEUED)
        assert [c.try_chat(max_tokens=1).status_code for c in server.clients()] == [429, 429]
    wait_for(lambda: not server.script.running())


def test_a_reload_reaches_every_worker_and_keeps_the_engine(server):
    engine = server.engine_core()
    server.script.play({5: "Hello."})
    server.config["models"][0]["served_model_name"] = [NAME, "alias"]
    server.path.write_text(yaml.safe_dump(server.config))
    server.popen.send_signal(signal.SIGHUP)
    for client in server.clients():
        wait_for(lambda client=client: client.try_chat(model="alias", seed=5).status_code == 200)
    assert server.engine_core() == engine


def test_signals_to_the_whole_group_drain_every_worker_and_then_end_the_engine(server):
    with ThreadPoolExecutor() as threads:
        streams = server.streams(threads)
        os.killpg(server.popen.pid, signal.SIGINT)
        signal_each(server.family(), signal.SIGTERM)  # As systemd does.
        assert list(map(text_of, streams)) == [TEXT, TEXT]
    assert server.popen.wait(60) == 0
    wait_for(server.has_ended)
    assert "force killing" not in server.log
    assert "Traceback" not in server.log


@pytest.mark.external
def test_after_a_sigkill_of_the_supervisor_the_workers_drain_and_the_engine_leaves(tmp_path):
    with Server(tmp_path) as server, ThreadPoolExecutor() as threads:
        streams = server.streams(threads)
        server.popen.kill()
        assert list(map(text_of, streams)) == [TEXT, TEXT]
        wait_for(server.has_ended, 60)


@pytest.mark.external
def test_of_two_engines_one_may_die_and_the_server_exits_with_the_last(tmp_path):
    with Server(tmp_path, {}, {"served_model_name": "other"}) as server:
        with ThreadPoolExecutor() as threads:
            streams = server.streams(threads)
            cores = (p for p in server.family() if p.is_running() and "EngineCore" in p.name())
            first, second = sorted(cores, key=psutil.Process.create_time)
            first.kill()
            for stream in streams:
                assert events_of(stream.result())[-1]["error"]["code"] == "engine_unavailable"
        for client in server.clients():
            assert client.try_chat().status_code == 503
            assert client.try_chat(model="other", max_tokens=1).status_code == 200
        second.kill()
        assert server.popen.wait(60) == 1
        assert "tokenway: The vLLM engine has died." in server.log
        wait_for(server.has_ended)


@pytest.mark.external
def test_a_long_prefill_of_one_worker_is_no_hang_to_the_other_but_a_frozen_engine_is(tmp_path):
    with Server(tmp_path, {"health_timeout": 2, "health_interval": 0.2}) as server:
        first, second = server.clients()
        server.script.play(first_step_waits=5)
        first.chat(messages=[user("word " * 400)], max_tokens=1)
        assert (first.status("/live"), second.status("/live")) == (200, 200)
        with ThreadPoolExecutor() as threads:
            streams = server.streams(threads)
            server.engine_core().suspend()
            for stream in streams:
                assert events_of(stream.result())[-1]["error"]["code"] == "engine_unavailable"
        assert server.popen.wait(60) == 1
        assert "tokenway: The vLLM engine has hung" in server.log
        wait_for(server.has_ended)


@pytest.mark.external
def test_a_worker_that_cannot_start_ends_the_engine_too(tmp_path):
    with Server(tmp_path, {"reasoning_parser": "nope"}) as server:
        wait_for(lambda: server.family() and server.popen.poll() is not None, PATIENCE)
        assert server.popen.returncode == 1
        assert "tokenway: There is no reasoning parser 'nope'" in server.log
        wait_for(server.has_ended)
