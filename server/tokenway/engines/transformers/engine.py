"""Runs a model with transformers, for machines without vLLM or a GPU."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, cast, get_args
from urllib.parse import parse_qsl

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.engines.base import Engine, EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.control import (
    FIRST_VERSION,
    LOAD_ADAPTER,
    UNLOAD_ADAPTER,
    Command,
    change_adapters,
)
from tokenway.engines.transformers.generator import GenerationTicket, Generator
from tokenway.engines.transformers.options import read_options
from tokenway.engines.transformers.worker import PauseMode, Runner, Worker


class TransformersEngine(Engine):
    takes_adapters = True
    weight_version = FIRST_VERSION
    """What the tokens that are sampled from now on are labelled with."""
    _is_started = False
    _runner: Runner[Any]
    _worker: Worker[Any]

    async def start(self) -> None:
        settings, options = self.settings, read_options(self.settings.engine_args)
        try:
            if self.model_format.purpose == "generate":
                generator = Generator(
                    settings, self.model_format, options, lambda: self.weight_version
                )
                self._runner, self.takes_images = generator, generator.takes_images
            else:  # Importing sentence-transformers takes seconds.
                from tokenway.engines.transformers.pooler import Pooler

                self._runner = Pooler(settings, self.model_format, options)
        except ImportError as error:
            raise SetupError(f"{error}. Install tokenway's `local` extra.") from None
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load the weights of {settings.model!r}: {error}") from None
        self._worker = Worker(self._runner, options.most_running)
        self._is_started = True

    async def close(self) -> None:
        if self._is_started:
            await self._worker.close()

    def problem(self) -> str | None:
        is_running = self._is_started and self._worker.is_running
        return None if is_running else "The transformers engine has stopped."

    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        return self._worker.run(GenerationTicket(request))

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        from tokenway.engines.transformers.pooler import PoolingTicket

        results: list[list[Vector]] = [v async for v in self._worker.run(PoolingTicket(request))]
        return results[0]

    async def control(self, command: Command) -> Any:
        query = dict(parse_qsl(command.query))
        match command.route:
            case "/pause":
                if (mode := query.get("mode", "abort")) not in get_args(PauseMode):
                    raise InvalidRequest("`mode` is abort, wait or keep.", "mode")
                keeps_cache = query.get("clear_cache", "").lower() in ("false", "0")
                await self.pause(cast(PauseMode, mode), clear_cache=not keeps_cache)
                return {"status": "paused"}
            case "/resume":
                await self.resume()
                return {"status": "resumed"}
            case "/is_paused":
                return {"is_paused": self.is_paused}
            case "/is_sleeping":
                return {"is_sleeping": False}
            case "/reset_prefix_cache":
                await self.reset_prefix_cache()
                return {"success": True}
            case "/reset_mm_cache" | "/reset_encoder_cache":  # It keeps nothing of images.
                return None
            case "/weight_info":
                return {"weight_version": self.weight_version}
            case "/update_weight_version":
                self.weight_version = (command.body or {})["new_version"]
                return {"success": True, "new_version": self.weight_version}
            case "/get_world_size":
                return {"world_size": 1}
            case route if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
                return await change_adapters(
                    command,
                    self.adapters,
                    lambda adapter: self.load_adapter(adapter.name, adapter.path),
                    self.unload_adapter,
                )
        raise InvalidRequest(
            f"The transformers engine has nothing like vLLM's {command.route}. It takes new "
            "weights at /v1/models/{name}/weights."
        )

    @property
    def is_paused(self) -> bool:
        return self._is_started and self._worker.pause_mode is not None

    async def holds_requests(self) -> bool:
        return self.is_paused

    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Aborts the requests, waits for them, or keeps them. Only `keep` takes new ones."""
        await self._worker.pause(mode)
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume(self) -> None:
        await self._worker.resume()

    async def reset_prefix_cache(self) -> None:
        if isinstance(self._runner, Generator):
            await self._worker.between_passes(self._runner.reset_prefix_cache)

    async def load_weights(self, path: str, version: str) -> Json:
        """Running requests wait meanwhile, and go on as if the new weights had read their past."""
        if not isinstance(generator := self._runner, Generator):
            raise InvalidRequest("The transformers engine loads weights only to generate.")

        def load() -> None:
            generator.load_weights(path, self._worker.tickets)
            self.weight_version = version

        await self._worker.between_passes(load)
        return {}

    @property
    def adapters(self) -> Mapping[str, str]:
        return self._runner.adapters.paths if self._is_started else super().adapters

    async def load_adapter(self, name: str, path: str) -> None:
        """It replaces one of that name, with which the running requests still finish."""
        await self._change_adapters(lambda: self._runner.adapters.load(name, path))

    async def unload_adapter(self, name: str) -> None:
        await self._change_adapters(lambda: self._runner.adapters.unload(name))

    async def _change_adapters(self, change: Callable[[], None]) -> None:
        def change_and_sweep() -> None:
            try:
                change()
            finally:
                self._runner.adapters.sweep({ticket.adapter_key for ticket in self._worker.tickets})

        await self._worker.between_passes(change_and_sweep)
