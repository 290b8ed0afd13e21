"""Starts one engine for several workers, as `vllm serve --api-server-count` does.

This runs in their supervisor. These are internals, so on another release it may stop the start.
"""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import Any

from vllm.logger import configure_logging_from_args
from vllm.v1.engine.admission_control import SharedAdmissionStats
from vllm.v1.engine.utils import bind_engine_zmq_listeners, launch_core_engines
from vllm.v1.executor import Executor

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.engines.vllm.config import engine_config, parse_flags
from tokenway.engines.vllm.health import started_processes
from tokenway.engines.vllm.link import EngineLink
from tokenway.engines.vllm.release import WORKERS, relying_on_vllm
from tokenway.engines.vllm.signals import EngineLock


class SharedEngine:
    """Call `launch`, `wait_until_ready` and, whatever has happened, `close`."""

    def __init__(self, settings: PipelineSettings, workers: int) -> None:
        self._arguments = parse_flags(settings)
        if self._arguments.enable_elastic_ep or self._arguments.enable_fault_tolerance:
            raise SetupError(
                "With --enable-elastic-ep or --enable-fault-tolerance, vLLM takes only one worker."
            )
        self._workers = workers
        # Workers wait for the weights too, and a process that starts its own engine has no limit.
        os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(7 * 86_400))
        self._handshake, self._cleanup = ExitStack(), ExitStack()
        self._deaths: list[Connection] = []

    @relying_on_vllm(*WORKERS)
    def launch(self) -> list[EngineLink]:
        """Starts the engine's processes, and returns a link for each worker."""
        configure_logging_from_args(self._arguments)
        args, config = engine_config(self._arguments, self._workers, -1)
        has_traces = config.observability_config.otlp_traces_endpoint is not None
        listeners = bind_engine_zmq_listeners(config, self._workers)
        self._cleanup.callback(listeners.cleanup)
        self._lock = EngineLock()
        with started_processes() as processes:
            self._launch = launch = self._handshake.enter_context(
                launch_core_engines(
                    config,
                    Executor.get_class(config),
                    has_traces or not args.disable_log_stats,
                    listeners.addresses,
                )
            )
        for manager in filter(None, (launch.coordinator, launch.engine_manager)):
            self._cleanup.callback(manager.shutdown)
        self._cleanup.callback(self._lock.release)

        common: dict[str, Any] = {"tensor_queue": launch.tensor_queue}
        if launch.coordinator:
            common["stats_update_address"] = launch.coordinator.get_stats_publish_address()
        if args.max_num_queued_reqs is not None:
            size = SharedAdmissionStats.num_counters(self._workers)
            common["mp_admission_counters"] = multiprocessing.RawArray("q", size)
        links = []
        prefills: Any = multiprocessing.RawArray("d", self._workers)
        for index, sockets in enumerate(zip(listeners.inputs, listeners.outputs, strict=True)):
            addresses = dict(common)
            for kind, listener in zip(("input", "output"), sockets, strict=True):
                addresses[f"{kind}_address"] = listener.address
                addresses[f"{kind}_listener"] = listener.socket
            reader, writer = multiprocessing.Pipe(duplex=False)
            self._deaths.append(writer)
            share = self._lock.share()
            links.append(
                EngineLink(index, self._workers, addresses, share, reader, processes, prefills)
            )
        return links

    @relying_on_vllm(*WORKERS)
    def wait_until_ready(self, workers: Sequence[BaseProcess]) -> None:
        """The end of one of these workers ends the wait, with an error."""
        self._launch.watched_frontend_processes = workers
        try:
            self._handshake.close()
        except RuntimeError as error:
            raise SetupError(f"vLLM did not start: {error}") from None
        self._lock.hold()
        if self._launch.engine_manager:  # There is none where all its processes are on other hosts.
            wait = self._launch.engine_manager.monitor_engine_liveness
            Thread(target=self._report_death, args=(wait,), daemon=True).start()

    def _report_death(self, wait_for_it: Callable[[], None]) -> None:
        wait_for_it()
        for pipe in self._deaths:
            with suppress(OSError):
                pipe.send_bytes(b"")

    def close(self) -> None:
        self._cleanup.close()
