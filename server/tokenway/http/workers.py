"""Starts the server, as one process or as several that share a port."""

import ipaddress
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile

from tokenway.config.settings import Settings
from tokenway.core import logs, metrics
from tokenway.core.errors import SetupError
from tokenway.http.keys import Keys
from tokenway.http.server import bind, run

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> int:
    """Returns the exit status."""
    if settings.workers > 1 and not (settings.upstream or settings.engine == "none"):
        raise SetupError("--workers needs --upstream: each worker would load the model again.")
    has_keys = bool(Keys(settings))
    with bind(settings) as listener:
        address, port = listener.getsockname()[:2]
        if not has_keys and not ipaddress.ip_address(address).is_loopback:
            logger.warning("listening on %s without an API key: set --api-key", address)
        if settings.workers == 1:
            run(settings, listener)
            return 0
    if settings.replay:
        logger.warning("each worker has its own --replay store, so turns that change worker miss")
    return _supervise(settings.model_copy(update={"port": port}))


def _work(settings: Settings) -> None:
    logs.configure(settings.log_level)
    parent = multiprocessing.parent_process()
    try:
        # With a socket each, the kernel spreads connections evenly; on a shared one it does not.
        run(settings, bind(settings, shared=True), parent.sentinel if parent else None)
    except SetupError as error:
        sys.exit(f"tokenway: {error.message}")


def _supervise(settings: Settings) -> int:
    """When one worker ends, all drain: restarting is the job of whatever started us."""
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=_work, args=(settings,)) for _ in range(settings.workers)]

    def stop(*_: object) -> None:
        for worker in workers:
            if worker.pid:
                worker.terminate()

    with tempfile.TemporaryDirectory(prefix="tokenway-metrics-") as directory:
        os.environ[metrics.SHARED_DIRECTORY] = directory
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        for worker in workers:
            worker.start()
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
        stop()
        for worker in workers:
            worker.join()
    return int(any(worker.exitcode not in (0, -signal.SIGTERM) for worker in workers))
