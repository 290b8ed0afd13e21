"""vLLM's `AsyncLLM`, in this process."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from vllm import envs

from tokenway.config.settings import PipelineSettings
from tokenway.core import metrics
from tokenway.engines.base import EngineRequest, PoolingRequest, PushingEngine, Receiver, Vector
from tokenway.engines.vllm import config as vllm_config
from tokenway.engines.vllm import pooling
from tokenway.engines.vllm.adapters import load_adapters
from tokenway.engines.vllm.link import EngineLink
from tokenway.engines.vllm.public import DEAD, PublicClient
from tokenway.engines.vllm.signals import EngineLock
from tokenway.engines.vllm_params import check_for_vllm
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

TESTED_RELEASE = "0.36.0"


class VllmEngine(PushingEngine):
    takes_adapters = True
    _llm: Any = None
    _lock: EngineLock | None = None
    _throughput: asyncio.Task[None] | None = None

    def __init__(
        self, settings: PipelineSettings, model: ModelFormat, link: EngineLink | None = None
    ) -> None:
        """With a link, the engine's processes are those that a supervisor has started."""
        super().__init__(settings, model)
        self._link = link

    async def start(self) -> None:
        is_tested = version("vllm").partition("+")[0] == TESTED_RELEASE
        arguments = vllm_config.parse_flags(self.settings)
        client = PublicClient
        if is_tested:
            from tokenway.engines.vllm.direct import DirectClient, configure_logging_from_args

            configure_logging_from_args(arguments)
            client = DirectClient
        else:
            logger.warning(
                "vLLM %s is not the tested release, %s, so only its public AsyncLLM.generate is "
                "used, which takes more CPU",
                version("vllm"),
                TESTED_RELEASE,
            )
        self._llm = llm = (
            self._connect(arguments, self._link) if self._link else self._launch(arguments)
        )
        metrics.retain("vllm:")
        self.context_length = llm.model_config.max_model_len
        self.takes_images = llm.model_config.is_multimodal_model
        self._client = client(llm, self.model.vocabulary)
        await self._client.start()
        await pooling.check_purpose(llm, self.model.purpose)
        self._client.adapters = await load_adapters(llm, self.settings.lora_modules)
        await llm.reset_mm_cache()  # Profiling leaves dummy images in it.
        self._throughput = asyncio.create_task(self._log_throughput())

    def _launch(self, arguments: Namespace) -> Any:
        self._lock = EngineLock()
        llm = vllm_config.start_engine(arguments)
        self._lock.hold()
        return llm

    def _connect(self, arguments: Namespace, link: EngineLink) -> Any:
        from tokenway.engines.vllm.shared_gauges import date_gauges_by_step

        llm = vllm_config.start_engine(arguments, link)
        link.watch(llm)
        date_gauges_by_step(llm)
        return llm

    async def _log_throughput(self) -> None:
        while True:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._llm.do_log_stats()

    async def close(self) -> None:
        if self._throughput:
            self._throughput.cancel()
        if self._lock:
            self._lock.release()
        if self._llm:
            self._llm.shutdown()

    def problem(self) -> str | None:
        return DEAD if self._llm.errored else None

    async def push(self, request: EngineRequest, receiver: Receiver) -> None:
        check_for_vllm(request, self.model, self.context_length)
        await self._client.push(request, receiver)

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        adapter = self._client.adapters[request.adapter]
        try:
            return await pooling.pool(self._llm, request, self.model.purpose, adapter)
        except Exception as error:
            raise self._client.translate(error) from error
