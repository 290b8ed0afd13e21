"""vLLM's `AsyncLLM`, in this process."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from vllm import PoolingParams, envs
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest

from tokenway.config.settings import Adapter, PipelineSettings
from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import CommandFailed, InvalidRequest, SetupError, Unavailable
from tokenway.engines.base import (
    Engine,
    EngineRequest,
    PoolingInput,
    PoolingRequest,
    Step,
    Vector,
)
from tokenway.engines.checkpoints import Checkpoints
from tokenway.engines.control import LOAD_ADAPTER, UNLOAD_ADAPTER, Command, Reload, change_adapters
from tokenway.engines.inbox import Inbox
from tokenway.engines.routing.ranks import Ranks, Ticket
from tokenway.engines.routing.router import Router
from tokenway.engines.vllm import config as vllm_config
from tokenway.engines.vllm import release
from tokenway.engines.vllm.health import LONG_PROMPT, Prefills, Processes, Watch, started_processes
from tokenway.engines.vllm.link import EngineLink
from tokenway.engines.vllm.public import DEAD, PublicClient
from tokenway.engines.vllm.signals import EngineLock
from tokenway.engines.vllm_params import check_for_vllm
from tokenway.formats.model_format import ModelFormat, Purpose

logger = logging.getLogger(__name__)

_TASKS = {"generate": "generate", "embed": "embed", "rank": "classify"}


class VllmEngine(Engine):
    takes_adapters = True
    _llm: Any = None
    _client: Any = None
    _lock: EngineLock | None = None
    _hang: str | None = None

    def __init__(
        self, settings: PipelineSettings, model_format: ModelFormat, link: EngineLink | None = None
    ) -> None:
        """With a link, the engine's processes are those that a supervisor has started."""
        super().__init__(settings, model_format)
        self._link = link
        self._prefills = Prefills(link.prefills, link.index) if link else Prefills()
        self._adapter_numbers = count(1)
        self._checkpoints = Checkpoints(settings, model_format.files)
        self._router, self._ranks = Router(), Ranks()
        self._loading = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._on_hang: dict[int, Callable[[], None]] = {}
        """What ends each running request, by its `id()`."""

    async def start(self) -> None:
        with release.relying_on_vllm(*(release.WORKERS if self._link else release.IN_PROCESS)):
            await self._start()
        self._tasks += map(asyncio.create_task, (self._log_throughput(), self._end_when_hung()))

    async def _start(self) -> None:
        arguments = vllm_config.parse_flags(self.settings)
        client = PublicClient
        if release.is_tested():
            from tokenway.engines.vllm.direct import DirectClient, configure_logging_from_args

            configure_logging_from_args(arguments)
            client = DirectClient
        else:
            logger.warning(
                "vLLM %s is not the tested release, %s, so only its public AsyncLLM.generate is "
                "used, which takes more CPU",
                release.installed(),
                release.TESTED_RELEASE,
            )
        if self._link:
            self._connect(arguments, self._link)
        else:
            self._launch(arguments)
        llm = self._llm
        metrics.retain("vllm:")
        self.context_length = llm.model_config.max_model_len
        self.takes_images = llm.model_config.is_multimodal_model
        self._skips_prompt = getattr(llm.vllm_config.cache_config, "kv_sharing_fast_prefill", False)
        self._client = client(llm, self.model_format.vocabulary, self._prefills)
        await self._client.start()
        await _check_purpose(llm, self.model_format.purpose)
        for adapter in self.settings.lora_modules:
            try:
                await self._load_adapter(adapter)
            except InvalidRequest as error:
                raise SetupError(error.message) from None
        if self.is_controlled:
            from tokenway.engines.vllm.control import Routes

            self._routes = Routes(llm)
        await llm.reset_mm_cache()  # Profiling leaves dummy images in it.

    def _launch(self, arguments: Namespace) -> None:
        self._lock = EngineLock()
        with started_processes() as processes:
            self._llm = vllm_config.start_engine(arguments)
        self._processes = Processes(processes)
        self._lock.hold()

    def _connect(self, arguments: Namespace, link: EngineLink) -> None:
        self._llm = vllm_config.start_engine(arguments, link)
        self._processes = Processes(link.processes)
        link.watch(self._llm)
        if release.is_tested():  # Elsewhere the gauges are as exact as `vllm serve` has them.
            from tokenway.engines.vllm.statistics import date_gauges_by_step

            date_gauges_by_step(self._llm)

    async def _end_when_hung(self) -> None:
        watch = Watch(self._llm, self.settings, self._processes, self._prefills)
        seconds = await watch.until_hung()
        self._hang = f"The vLLM engine has hung: it gave no answer for {seconds:.0f} s."
        for end in self._on_hang.values():
            end()
        # That frees the GPU, tells the other workers, and leaves nothing for `close` to wait for.
        self._processes.kill()

    async def _log_throughput(self) -> None:
        while True:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._llm.do_log_stats()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._lock:
            self._lock.release()
        if self._llm:
            self._llm.shutdown()

    def problem(self) -> str | None:
        return self._hang or (DEAD if self._llm.errored else None)

    async def holds_requests(self) -> bool:
        """The engine is asked, since another worker may have paused it."""
        return self.is_controlled and bool(await self._llm.is_sleeping())  # Or merely paused.

    @contextmanager
    def _watched(
        self, request: object, on_hang: Callable[[], None], *, is_long: bool
    ) -> Iterator[None]:
        """A request must end if the engine hangs, even where its processes cannot be killed."""
        if self._hang:
            raise Unavailable(self._hang)
        if is_long:
            self._prefills.begin(id(request))
        self._on_hang[id(request)] = on_hang
        try:
            yield
        finally:
            del self._on_hang[id(request)]
            self._prefills.end(id(request))

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        check_for_vllm(request, self.model_format, self.context_length)
        if self._skips_prompt and request.sampling.prompt_logprobs is not None:
            raise InvalidRequest(
                "The engine runs with --kv-sharing-fast-prefill, which gives wrong logprobs for a "
                "prompt. Serve the model without that flag to score prompts.",
                "prompt_logprobs",
            )
        is_long = len(request.prompt) >= LONG_PROMPT or bool(request.images)
        inbox, ranks = Inbox(request), self._ranks.current(self._client.rank_numbers)
        with (
            self._watched(
                request, lambda: inbox.fail(Unavailable(self._hang or DEAD)), is_long=is_long
            ),
            self._router.place(request, ranks) if len(ranks) > 1 else Ticket(ranks[0]) as ticket,
        ):
            async with self._client.feeding(inbox, request, ticket.rank.number):
                async for step in inbox:
                    ticket.begin()
                    yield step

    async def wind_up(self, request: EngineRequest) -> bool:
        return bool(await self._client.wind_up(request))

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        adapter = self._client.adapter(request.adapter)
        is_long = sum(len(each.ids) for each in request.inputs) >= LONG_PROMPT
        try:
            async with asyncio.timeout(None) as limit:
                with self._watched(request, lambda: limit.reschedule(0), is_long=is_long):
                    return await _pool(self._llm, request, self.model_format.purpose, adapter)
        except Exception as error:
            if self._hang:
                raise Unavailable(self._hang) from None
            raise self._client.translate(error) from error

    @property
    def adapters(self) -> Mapping[str, str]:
        if self._client is None:
            return super().adapters
        return {name: lora.lora_path for name, lora in list(self._client.adapters.items()) if name}

    async def control(self, command: Command) -> Any:
        if command.route not in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            return await self._send(command)
        if self._link:
            raise InvalidRequest("With --workers, adapters are loaded only at the start.")
        if self._llm.vllm_config.lora_config is None:
            raise InvalidRequest("vLLM takes adapters only if it is started with --enable-lora.")
        return await change_adapters(command, self.adapters, self._load_adapter, self._unload)

    async def _send(self, command: Command) -> Any:
        """The engine may wait meanwhile, for a disk or a trainer, without having hung."""
        self._prefills.begin(id(command))
        try:
            return await self._routes.send(command)
        finally:
            self._prefills.end(id(command))
            self._ranks.note(command)

    async def _load_adapter(self, adapter: Adapter) -> None:
        """Here and now, since one that first fails in a request kills the engine."""
        options = {"is_3d_lora_weight": True} if adapter.is_3d_lora_weight else {}
        request = LoRARequest(adapter.name, next(self._adapter_numbers), adapter.path, **options)
        try:
            await self._llm.add_lora(request)
        except Exception as error:  # The engine's process sends any failure as a bare Exception.
            raise InvalidRequest(f"Cannot load the adapter {adapter.name!r}: {error}") from None
        self._client.adapters[adapter.name] = request

    async def _unload(self, name: str) -> None:
        """As in vLLM's server, the engine keeps it for running requests, until it needs room."""
        del self._client.adapters[name]

    async def load_weights(self, path: str, version: str) -> Json:
        checkpoints, send = self._checkpoints, self._send
        async with self._loading:
            checkpoint = await asyncio.to_thread(checkpoints.check, path, version)
            old = (await send(Command("/weight_info")))["weight_version"]
            old_path = await asyncio.to_thread(checkpoints.path_of, old, self.settings.model)
            reload = Reload(send)
            try:
                await reload.load(checkpoint.path, version, old_path)
            except CommandFailed as error:
                raise CommandFailed(f"vLLM did not load {path}: {error.message}") from None
            finally:
                await reload.finish()
            checkpoints.latest = checkpoint
        return {}


async def _check_purpose(llm: Any, purpose: Purpose) -> None:
    if _TASKS[purpose] not in (tasks := await llm.get_supported_tasks()):
        raise SetupError(
            f"tokenway takes this model to {purpose}, but vLLM offers: {', '.join(tasks)}. "
            "Say what it is for with --runner or --convert, before any --."
        )
    if purpose == "rank" and (labels := llm.model_config.hf_config.num_labels) != 1:
        raise SetupError(f"A model that ranks gives one score, and this one gives {labels}.")


async def _pool(llm: Any, request: PoolingRequest, purpose: Purpose, adapter: Any) -> list[Vector]:
    async def encode(place: int, input: PoolingInput) -> Vector:
        params = PoolingParams(task=_TASKS[purpose], dimensions=request.dimensions)
        if input.second_start is not None:
            params.extra_kwargs = {
                "compressed_token_type_ids": (input.second_start, len(input.ids))
            }
        prompt = tokens_input(input.ids.tolist(), cache_salt=request.cache_salt)
        outputs = llm.encode(
            prompt, params, f"{request.id}-{place}", lora_request=adapter, priority=request.priority
        )
        *_, last = [output async for output in outputs]
        return np.asarray(last.outputs.data.float().reshape(-1), np.float32)

    tasks = [asyncio.create_task(encode(*each)) for each in enumerate(request.inputs)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # Cancelling aborts it in the engine.
            task.cancel()
