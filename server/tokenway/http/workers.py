"""Starts the server, as one process or as several that share an address and their engines."""

import asyncio
import fcntl
import ipaddress
import logging
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread

from tokenway.config.sources import Config, Sources
from tokenway.core import logs, metrics
from tokenway.core.errors import SetupError, StoreFailed, TokenwayError
from tokenway.engines.choose import create_shared_engine
from tokenway.engines.vllm.link import EngineLink
from tokenway.gateway.loading import naming
from tokenway.http.listening import bind, listening, name_of
from tokenway.http.server import run
from tokenway.http.tls import create_context
from tokenway.store.choose import create_store, store_address

logger = logging.getLogger(__name__)

_Work = Callable[[Mapping[str, EngineLink]], None]


def serve(sources: Sources, config: Config) -> int:
    """Returns the exit status."""
    settings = config.server
    if settings.ssl_certfile:
        create_context(settings)  # Before the engines, which can take minutes.
    with listening(settings) as listener:
        _check_reach(config, None if settings.uds else listener.getsockname()[0])
        store = store_address(settings, name_of(listener))
        if settings.workers == 1:
            run(sources, config, listener, store)
            return 0
        shared: int | socket.socket = listener
        if not settings.uds:
            shared = listener.getsockname()[1]
            listener.close()
        asyncio.run(_check(store))  # Before the engines too.
        return _supervise(config, partial(_work, sources, config, shared, store))


def _check_reach(config: Config, address: str | None) -> None:
    """A Unix socket has no `address`. Like loopback, it can be reached from this machine alone."""
    settings = config.server
    if not config.keys and address and not ipaddress.ip_address(address).is_loopback:
        if settings.engine_control:
            raise SetupError(
                f"With --engine-control and no keys, anyone who reaches {address} could "
                "replace the weights. Give --config a key with `admin: true`, or listen on "
                "--host 127.0.0.1."
            )
        logger.warning("listening on %s without an API key: set --api-key", address)
    if settings.engine_control and config.keys and not any(k.is_admin for k in config.keys):
        logger.warning("nobody can use --engine-control: no key has `admin: true`")
    if settings.ssl_ca_certs and not settings.ssl_cert_reqs:
        logger.warning("clients need no certificate: --ssl-ca-certs needs --ssl-cert-reqs 2")


async def _check(address: str) -> None:
    store = create_store(address)
    try:
        with suppress(StoreFailed):  # The workers go on without it until it is back.
            await store.open()
    finally:
        await store.close()


def _work(
    sources: Sources,
    config: Config,
    shared: int | socket.socket,
    store: str,
    links: Mapping[str, EngineLink],
) -> None:
    """What the workers have `shared` is a port, or a Unix socket, whose path only one can bind."""
    logs.configure(config.server.log_level, config.server.log_format)
    Thread(target=_stop_when_orphaned, daemon=True).start()
    try:
        if isinstance(shared, int):  # With a socket each, the kernel spreads connections evenly.
            shared = bind(config.server.model_copy(update={"port": shared}), shared=True)
        run(sources, config, shared, store, links)
    except TokenwayError as error:
        sys.exit(f"tokenway: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)


def _stop_when_orphaned() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _supervise(config: Config, work: _Work) -> int:
    """When one worker ends, all drain: restarting is the job of whatever started us."""
    workers: list[BaseProcess] = []

    def pass_on(number: int, frame: object) -> None:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, signal.SIGHUP if number == signal.SIGHUP else signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as stack:
        os.environ[metrics.SHARED_DIRECTORY] = stack.enter_context(workers_folder())
        engines = stack.enter_context(ExitStack())
        stack.callback(_end, workers)  # Before the engines, which the workers need to drain.
        _start(config, work, workers, engines)
        # SIGHUP only now, so that the workers and the engines inherit ignoring it.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, pass_on)
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
    return int(any(worker.exitcode not in (0, -signal.SIGTERM) for worker in workers))


def _start(config: Config, work: _Work, workers: list[BaseProcess], stack: ExitStack) -> None:
    """Adds the started workers to `workers`, and the engines' ends to `stack`."""
    count, is_one_of_many = config.server.workers, len(config.models) > 1
    engines = {}
    for settings in (model for model in config.models if model.is_in_process):
        with naming(settings, is_needed=is_one_of_many):
            engines[settings.name] = stack.enter_context(
                closing(create_shared_engine(settings, count))
            )
    links, loading = {}, None
    for name, engine in engines.items():
        if loading:  # In turn, since each measures the memory that is free.
            loading.wait_until_ready(())
        links[name], loading = engine.launch(), engine
    for index in range(count):  # While the last engine loads.
        own = {name: each[index] for name, each in links.items()}
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=work, args=(own,))
        worker.start()
        workers.append(worker)
    if loading:
        loading.wait_until_ready(workers)


def _end(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()


_PREFIX, _MARK = "tokenway-workers-", "locked"


@contextmanager
def workers_folder() -> Iterator[str]:
    """A server that is killed cannot remove its own, so the next one to start does."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError), _locked(mark.parent):
            shutil.rmtree(mark.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(Path(folder)):
        Path(folder, _MARK).touch()
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `OSError` if a running server has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
