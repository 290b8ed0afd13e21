"""The routers that are compared. Each starts afresh, and `use` tells it of the replicas."""

import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path

from yarl import URL

from tests.support import models
from tests.support.gateway import Process, free_port, serve, wait_for
from tests.support.outside import clean_environment, from_pypi

PATIENCE = 120


class Smg:
    def __init__(self, policy, replicas):
        self._policy, self._replicas, self._stack = policy, replicas, ExitStack()

    async def __aenter__(self):
        programs, port = from_pypi(Path(__file__).with_name("requirements.txt")), free_port()
        command = [programs / "smg", "launch", "--policy", self._policy, "--backend", "vllm"]
        command += ["--host", "127.0.0.1", "--port", port, "--disable-tokenizer-autoload"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with ExitStack() as stack:
            variables = stack.enter_context(clean_environment(programs))
            process = stack.enter_context(Process(command, port, variables, inherit=False))
            self._client = process.wait().client
            self._stack = stack.pop_all()
        self.urls = [self._client.url]
        return self

    async def __aexit__(self, *_):
        self._stack.close()

    def _workers(self):
        return {each["url"]: each for each in self._client.http.get("/workers").json()["workers"]}

    async def use(self, numbers):
        wanted, had = {self._replicas[number] for number in numbers}, self._workers()
        for url in sorted(wanted - had.keys()):
            self._client.http.post("/workers", json={"url": url}).raise_for_status()
        for url in had.keys() - wanted:
            self._client.http.delete(f"/workers/{had[url]['id']}").raise_for_status()

        def is_done():
            workers = self._workers()
            return workers.keys() == wanted and all(w["is_healthy"] for w in workers.values())

        await asyncio.to_thread(wait_for, is_done, PATIENCE)


class Relay:
    """A replica's address, behind which it can seem to be down."""

    def __init__(self, url):
        self.is_open, self._port, self._writers = False, URL(url).port, set()

    async def start(self):
        self.server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def set_open(self, is_open):
        self.is_open = is_open
        for writer in () if is_open else self._writers:
            writer.close()

    async def _connect(self, reader, writer):
        if not self.is_open:
            writer.close()
            return
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(reader, their_writer), self._copy(their_reader, writer))

    async def _copy(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        self._writers.remove(writer)
        writer.close()


class Tokenway:
    def __init__(self, gateways, replicas):
        self._count, self._relays = gateways, [Relay(url) for url in replicas]

    async def __aenter__(self):
        flags = ["--store", "memory", "--max-model-len", 32768, "--health-interval", 2]
        for relay in self._relays:
            await relay.start()
            flags += ["--upstream", relay.url]
        with ExitStack() as stack:
            started = [stack.enter_context(serve(models.SMOL, *flags)) for _ in range(self._count)]
            self._clients = [(await asyncio.to_thread(p.wait, "/live")).client for p in started]
            self._stack = stack.pop_all()
        self.urls = [client.url for client in self._clients]
        return self

    async def __aexit__(self, *_):
        self._stack.close()
        for relay in self._relays:
            relay.set_open(False)
            relay.server.close()
        await asyncio.sleep(0.1)

    async def use(self, numbers):
        for number, relay in enumerate(self._relays):
            relay.set_open(number in numbers)

        def is_done():
            return all(
                client.metric(f'tokenway_replica_healthy{{replica="{relay.url}"}}') == relay.is_open
                for client in self._clients
                for relay in self._relays
            )

        await asyncio.to_thread(wait_for, is_done, PATIENCE)
