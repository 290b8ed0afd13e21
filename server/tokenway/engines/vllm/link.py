"""What a worker needs to use an engine that its supervisor has started. It imports no vLLM."""

from collections.abc import MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from threading import Event
from typing import Any

from tokenway.engines.vllm.signals import LockShare


@dataclass(frozen=True)
class EngineLink:
    """It is an argument of the worker's process, which is how its descriptors get there."""

    index: int
    count: int
    addresses: dict[str, Any]
    """`AsyncLLM`'s `client_addresses`."""
    lock: LockShare
    deaths: Connection
    """The supervisor writes to it when the engine has ended."""
    processes: Sequence[int]
    """The ids of those that the supervisor has started for the engine."""
    prefills: MutableSequence[float]
    """For `Prefills`."""

    def watch(self, llm: Any) -> None:
        """Has the client notice the engine's death, as it does that of an engine of its own."""
        resources = llm.engine_core.resources
        if not hasattr(resources, "engine_manager"):
            raise AttributeError("its client has no engine_manager")
        resources.engine_manager = _SupervisedEngine(self.deaths)
        llm.engine_core.start_engine_core_monitor()


@dataclass(frozen=True)
class _SupervisedEngine:
    deaths: Connection

    def monitor_engine_liveness(self) -> None:
        with suppress(EOFError):
            self.deaths.recv_bytes()
            return
        Event().wait()  # Only the supervisor is gone. The engine runs on while we drain.

    def shutdown(self, timeout: float | None = None) -> None:
        """That is for the supervisor to do, when every worker has ended."""
