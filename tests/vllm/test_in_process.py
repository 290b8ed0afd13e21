"""The engine in our process is configured, started and stopped as `vllm serve`'s is."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import models
from tests.support.gateway import (
    NAME,
    TOKENWAY,
    Process,
    events_of,
    free_port,
    signal_each,
    wait_for,
)
from tests.support.replies import joined
from tests.support.vllm import Script, still_running

pytestmark = pytest.mark.vllm

MODEL = "llama-3.1"
TEXT = "One two three four five six seven eight nine ten eleven twelve."
MAY_DIFFER = {
    "vllm_config.instance_id": "It is made from the time.",
    "client_addresses": "vllm serve passes an empty dict for None.",
}


def test_the_engine_gets_the_config_that_vllm_serve_builds_from_the_same_line(tmp_path):
    flags = ["--max-model-len", "32k", "--served-model-name", "m", "--aggregate-engine-logging"]
    flags += ["--enable-log-requests", "--scheduling-policy", "priority", "--seed", "3"]
    flags += ["--no-enable_prefix_caching", "-cc.cudagraph_mode=NONE", "--trust-remote-code"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "llama3_json"]
    program = [sys.executable, "-P", models.ROOT / "tests/support/engine_config.py"]

    def run(command, *words):
        address = ["--host", "127.0.0.1", "--port", free_port()]
        output = tmp_path / f"{command}.json"
        line = [*program, output, command, "serve", models.folder(MODEL), *address, *words]
        with Process(line, 0, Script().environment) as process:
            assert process.popen.wait(200) == 0, process.log
            return json.loads(output.read_text()), process.log

    models.folder(MODEL)
    with ThreadPoolExecutor() as threads:
        (ours, log), (theirs, _) = threads.map(lambda c: run(c, *flags), ["tokenway", "vllm"])
    assert "engine: vllm, because vLLM is installed and has a device" in log
    assert "--enable-auto-tool-choice is not needed" in log
    assert len(theirs) > 300
    assert {name for name in ours | theirs if ours.get(name) != theirs.get(name)} == {*MAY_DIFFER}
    scheduler = "vllm_config.scheduler_config"
    sizes = ours[f"{scheduler}.max_num_seqs"], ours[f"{scheduler}.max_num_batched_tokens"]
    assert (*sizes, ours["start_method"]) == ("1024", "8192", "'spawn'")


def start(script, **options):
    port = free_port()
    command = [*TOKENWAY, "serve", models.folder(MODEL), "--port", port, "--engine", "vllm"]
    command += ["--", "--served-model-name", NAME]
    environment = script.environment | {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    # On a busy machine, an engine needs more than vLLM's five seconds to end by itself.
    environment["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"] = "25"
    return Process(command, port, environment, **options)


def test_signals_to_the_whole_group_drain_the_streams_and_then_end_the_engine():
    script = Script()
    script.play({1: TEXT}, steps_per_second=4)
    # In a process group of its own, as under a shell.
    with start(script, start_new_session=True) as gateway, ThreadPoolExecutor() as threads:
        stream = threads.submit(gateway.wait().client.chunks, seed=1)
        wait_for(lambda: script.added(1))
        os.killpg(gateway.popen.pid, signal.SIGINT)
        signal_each(gateway.family(), signal.SIGTERM)  # As systemd does.
        assert joined(stream.result())["choices"][0]["content"] == TEXT
        assert gateway.popen.wait(30) == 0
        wait_for(lambda: not still_running(gateway))
        assert "generation throughput" in gateway.log
        assert "force killing" not in gateway.log


def test_after_a_sigkill_the_port_is_free_and_the_engine_leaves():
    with start(Script(), preloaded=True) as gateway:
        port = gateway.wait().client.port
        children = gateway.family() - {psutil.Process(gateway.popen.pid)}
        assert port not in {c.laddr.port for child in children for c in child.net_connections()}
        gateway.popen.kill()
        gateway.popen.wait()
        socket.create_server(("127.0.0.1", port)).close()
        wait_for(lambda: not still_running(gateway), 30)


def test_when_the_engine_is_killed_streams_get_their_error_and_the_process_exits():
    script = Script()
    script.play(steps_per_second=4)
    with start(script, preloaded=True) as gateway, ThreadPoolExecutor() as threads:
        client = gateway.wait().client
        stream, buffered = (threads.submit(client.try_chat, stream=s) for s in (True, False))
        wait_for(
            lambda: (
                script.running() == 2
                and client.metric("tokenway_time_to_first_token_seconds_count") == 2
            )
        )
        engine = gateway.engine_core()
        engine.kill()
        assert events_of(stream.result())[-1]["error"]["code"] == "engine_unavailable"
        assert buffered.result().status_code == 503
        assert gateway.popen.wait(30) == 1
        assert "tokenway: The vLLM engine has died." in gateway.log
