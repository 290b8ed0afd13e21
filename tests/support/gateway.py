"""Gateways on real loopback sockets: in a thread around a scripted engine, or as a process."""

import asyncio
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import uvloop
import yaml

from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.preloaded import IS_USED, Fork
from tests.support.requests import user
from tokenway.config.server_settings import ServerSettings
from tokenway.config.sources import Config, Sources
from tokenway.engines.choose import create_engine
from tokenway.gateway.batch import Batch
from tokenway.gateway.callers import Callers
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.gateway.gateway import Gateway, create_ledger
from tokenway.http.listening import bind
from tokenway.http.server import Server
from tokenway.pipeline.pipeline import Pipeline
from tokenway.store.choose import MEMORY

NAME = "test-model"
TOKENWAY = [sys.executable, "-m", "tokenway"]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For clients of plain HTTP, each of which would otherwise read all the system's certificates."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def events_of(response):
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


class Client:
    def __init__(self, port, key="unused", *, certificate=None, uds=None):
        """With the server's `certificate`, it speaks HTTPS."""
        self.port = port
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{port}"
        self.key = key
        self.tls = certificate and ssl.create_default_context(cafile=certificate)
        headers = {"Authorization": f"Bearer {key}"}
        transport = httpx.HTTPTransport(verify=self.tls or NO_TLS, uds=uds and str(uds))
        self.http = httpx.Client(
            base_url=self.url, timeout=120, headers=headers, transport=transport
        )

    @property
    def openai(self):
        import openai  # Either SDK takes seconds to import.

        return openai.OpenAI(base_url=f"{self.url}/v1", **self._options_for(openai))

    @property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **self._options_for(anthropic))

    def _options_for(self, sdk):
        http = sdk.DefaultHttpxClient(verify=self.tls or NO_TLS)
        return {"api_key": self.key, "max_retries": 0, "http_client": http}

    def status(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def post(self, path, /, **body):
        return self.http.post(path, json={"model": NAME, **body})

    def ok(self, path, /, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def try_chat(self, **body):
        return self.post("/v1/chat/completions", **{"messages": [user("Hi")], **body})

    def chat(self, **body):
        return self.ok("/v1/chat/completions", **{"messages": [user("Hi")], **body})

    def render(self, **body):
        return self.ok("/v1/chat/completions/render", **{"messages": [user("Hi")], **body})

    def chunks(self, **body):
        return events_of(self.try_chat(stream=True, stream_options={"include_usage": True}, **body))

    def metric(self, selector):
        """The sum of the series whose names start so, and that have at least these labels."""
        name, labels = selector.partition("{")[0], re.findall(r'\w+="[^"]*"', selector)
        lines = self.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith(name) and all(label in line for label in labels)
        )


def gateway_around(engine, config=None):
    """A gateway with one model. Open its ledger before it serves."""
    config = config or Config(ServerSettings(), [engine.settings])
    served = ServedModel.of(Pipeline(engine.settings, engine.model_format, engine))
    callers = Callers(config.keys, share_prefix_cache=config.server.share_prefix_cache)
    url = config.server.store
    ledger = create_ledger(config, url.get_secret_value() if url else MEMORY)
    return Gateway(Catalogue([served]), callers, ledger, config.server)


def run_batch(engine, source, target):
    async def run(batch):
        gateway = gateway_around(engine)
        await gateway.ledger.open()
        try:
            await batch.run(gateway, 1, lambda: None)
        finally:
            await gateway.ledger.close()

    with closing(Batch(source, target, engine.settings)) as batch:
        asyncio.run(run(batch))


@contextmanager
def in_thread(family, config=None, **options):
    """Yields a `Client`. Options are flags, as fields; without an engine, one is scripted."""
    flags = {"model": models.folder(family), "served_model_name": NAME, "port": 0, **options}
    config = Sources(flags, config).load()
    (settings,) = config.models
    formats = ("chat_template", "reasoning_parser", "tool_call_parser", "format_file", "runner")
    model = models.model(family, **{name: options[name] for name in formats if name in options})
    is_real = settings.upstream or settings.engine == "transformers"
    engine = (create_engine if is_real else ScriptedEngine)(settings, model)
    engine.is_controlled = config.server.engine_control
    gateway = gateway_around(engine, config)
    server, listener = Server(config.server, gateway), bind(config.server)
    certificate, uds = config.server.ssl_certfile, config.server.uds
    port = 80 if uds else listener.getsockname()[1]
    client = Client(port, *options.get("api_key", ())[:1], certificate=certificate, uds=uds)
    client.engine, client.server = engine, server
    loop = uvloop.new_event_loop()
    client.stop = lambda: loop.call_soon_threadsafe(server.stop)

    def run():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(gateway.ledger.open())
            runner.run(engine.start())
            runner.run(server.serve([listener]))
            runner.run(gateway.sessions.finish_writes())
            runner.run(engine.close())
            runner.run(gateway.ledger.close())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    wait_for(lambda: server.started or not thread.is_alive(), 120)
    assert server.started
    try:
        yield client
    finally:
        client.http.close()
        server.should_exit = True
        thread.join(10)


def signal_each(processes, number):
    """Some may have ended: a helper of the start, or a child whose parent had the signal first."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Process:
    """A server that is ended, with its children, when the `with` block is left.

    With `preloaded`, a test's process starts with vLLM imported.
    """

    def __init__(
        self, command, port, environment=None, *, inherit=True, preloaded=False, **options
    ):
        variables = dict(os.environ) if inherit else {}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self._state = tempfile.TemporaryDirectory()  # A port that comes again finds no old store.
        variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        variables |= {"XDG_STATE_HOME": self._state.name} | (environment or {})
        if preloaded and IS_USED:
            start = Fork
        else:
            start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.popen = start(list(map(str, command)), env=variables, stdout=self._log, **options)
        self.client = Client(port)
        self._family = {psutil.Process(self.popen.pid)}

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        """The process and every descendant seen so far."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(psutil.Process(self.popen.pid).children(recursive=True))
        return self._family

    def listeners(self):
        def listens(member):
            return member.is_running() and any(
                c.status == psutil.CONN_LISTEN for c in member.net_connections()
            )

        return [member for member in self.family() if listens(member)]

    def workers(self):
        """The processes that serve the port."""
        ports = {w: [c.laddr.port for c in w.net_connections()] for w in self.listeners()}
        return [worker for worker in ports if self.client.port in ports[worker]]

    def engine_core(self):
        (found,) = (
            p for p in self.family() if p.is_running() and "EngineCore" in "".join(p.cmdline())
        )
        return found

    def wait(self, path="/health", seconds=280):
        def is_up():
            assert self.popen.poll() is None, self.log
            return self.client.status(path) == 200

        wait_for(is_up, seconds)
        self.family()
        return self

    def kill(self):
        signal_each(self.family(), signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.http.close()
        self._state.cleanup()


def serve(model, *flags, **options):
    """Starts `tokenway serve`. Call `wait()` on the result."""
    port = free_port()
    command = [
        *TOKENWAY,
        "serve",
        models.folder(model),
        "--port",
        port,
        "--served-model-name",
        NAME,
    ]
    return Process([*command, *flags], port, **options)


def serve_config(path, config, *flags, **options):
    """Writes the file, and starts `tokenway serve --config`. Call `wait()` on the result."""
    path.write_text(yaml.safe_dump(config))
    port = free_port()
    return Process([*TOKENWAY, "serve", "--config", path, "--port", port, *flags], port, **options)
