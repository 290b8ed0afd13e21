"""Starts the server, as one process or as several that share a port."""

import ipaddress
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile

from tokenway.config.sources import Config, Sources
from tokenway.core import logs, metrics
from tokenway.core.errors import SetupError
from tokenway.http.server import bind, run

logger = logging.getLogger(__name__)


def serve(sources: Sources, config: Config) -> int:
    """Returns the exit status."""
    settings = config.server
    if settings.workers > 1 and any(model.is_in_process for model in config.models):
        raise SetupError("--workers needs --upstream: each worker would load the model again.")
    with bind(settings) as listener:
        address, port = listener.getsockname()[:2]
        if not config.keys and not ipaddress.ip_address(address).is_loopback:
            logger.warning("listening on %s without an API key: set --api-key", address)
        if settings.workers == 1:
            run(sources, config, listener)
            return 0
    return _supervise(sources, config, port)


def _work(sources: Sources, config: Config, port: int) -> None:
    logs.configure(config.server.log_level, config.server.log_format)
    parent = multiprocessing.parent_process()
    try:
        # With a socket each, the kernel spreads connections evenly; on a shared one it does not.
        listener = bind(config.server.model_copy(update={"port": port}), shared=True)
        run(sources, config, listener, parent.sentinel if parent else None)
    except SetupError as error:
        sys.exit(f"tokenway: {error.message}")


def _supervise(sources: Sources, config: Config, port: int) -> int:
    """When one worker ends, all drain: restarting is the job of whatever started us."""
    context, count = multiprocessing.get_context("spawn"), config.server.workers
    workers = [context.Process(target=_work, args=(sources, config, port)) for _ in range(count)]

    def stop(*_: object) -> None:
        for worker in workers:
            if worker.pid:
                worker.terminate()

    def pass_on(number: int, frame: object) -> None:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    with tempfile.TemporaryDirectory(prefix="tokenway-metrics-") as directory:
        os.environ[metrics.SHARED_DIRECTORY] = directory
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        for worker in workers:
            worker.start()
        signal.signal(signal.SIGHUP, pass_on)  # Only now, so that the workers inherit ignoring it.
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
        stop()
        for worker in workers:
            worker.join()
    return int(any(worker.exitcode not in (0, -signal.SIGTERM) for worker in workers))
