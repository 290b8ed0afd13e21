"""Reads the models' files and starts their engines: at the start, and again for a reload."""

import asyncio
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any

from tokenway.config.settings import (
    EngineSettings,
    FormatSettings,
    PipelineSettings,
    ReplicaSettings,
)
from tokenway.core import metrics
from tokenway.core.errors import SetupError
from tokenway.engines.base import Engine
from tokenway.engines.choose import create_engine
from tokenway.engines.vllm.link import EngineLink
from tokenway.formats import report
from tokenway.formats.model_format import ModelFormat
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.pipeline.pipeline import Pipeline
from tokenway.tokens.files import ModelFiles, read_model_files

logger = logging.getLogger(__name__)

_MOST_READERS = 4
"""Each is a process of about 500 MB."""


def _engine_part(settings: PipelineSettings) -> dict[str, Any]:
    return settings.part(FormatSettings, EngineSettings, ReplicaSettings)


@contextmanager
def naming(settings: PipelineSettings, *, is_needed: bool) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"model {settings.name!r}: " * is_needed + error.message) from None


class Loader:
    """An engine in this process is started once, and stays until the process ends."""

    def __init__(
        self, links: Mapping[str, EngineLink] | None = None, *, is_controlled: bool = False
    ) -> None:
        self._links = links or {}
        self._is_controlled = is_controlled
        self._pipelines: dict[Engine, Pipeline] = {}
        """The latest one of each running engine."""

    async def load(self, models: Sequence[PipelineSettings]) -> Catalogue:
        """If it raises, all is as it was."""
        is_reload = bool(self._pipelines)
        plan = self._plan(models) if is_reload else [(settings, None) for settings in models]
        new = [settings for settings, running in plan if running is None]
        is_one_of_many = is_reload or len(models) > 1
        if is_reload:
            formats = await asyncio.to_thread(self._formats, new, is_one_of_many)
        else:  # On this thread, where a signal ends a slow download.
            formats = self._formats(new, is_one_of_many)
        served, engines = [], []
        for settings, running in plan:
            with naming(settings, is_needed=is_one_of_many):
                if running:
                    pipeline = Pipeline(settings, running.model_format, running.engine)
                else:
                    model_format, link = formats[settings.name], self._links.get(settings.name)
                    engines.append(engine := create_engine(settings, model_format, link))
                    engine.is_controlled = self._is_controlled
                    pipeline = Pipeline(settings, model_format, engine)
                served.append(ServedModel.of(pipeline))
        serving = {p.settings.name for p in self._pipelines.values() if not p.engine.problem()}
        await _start(engines, serving, is_one_of_many)
        for each in served:
            self._pipelines[each.pipeline.engine] = each.pipeline
            metrics.start_series(each.name)
        return Catalogue(served)

    def take_unused(self, catalogue: Catalogue) -> list[Engine]:
        """The caller closes them, when the requests that may still use them are over."""
        used = {model.pipeline.engine for model in catalogue.models}
        unused = [e for e in self._pipelines if e not in used and not e.settings.is_in_process]
        for engine in unused:
            del self._pipelines[engine]
        return unused

    async def close(self) -> None:
        await asyncio.gather(*(engine.close() for engine in self._pipelines))

    def _plan(
        self, models: Sequence[PipelineSettings]
    ) -> list[tuple[PipelineSettings, Pipeline | None]]:
        """Each model that can be served, with the pipeline whose engine it takes over."""
        plan: list[tuple[PipelineSettings, Pipeline | None]] = []
        names, free = {settings.name for settings in models}, list(self._pipelines.values())
        for settings in models:
            named = [p for p in free if p.settings.name == settings.name]
            # Replicas are known to the metrics by their model's name, so there a name is new.
            renamed = [p for p in free if p.settings.name not in names and settings.is_in_process]
            part = _engine_part(settings)
            running = next((p for p in named + renamed if _engine_part(p.settings) == part), None)
            if running is None and settings.is_in_process:
                if not named:
                    logger.warning(
                        "%s needs a restart: its engine is in this process", settings.name
                    )
                    continue
                old = _engine_part((running := named[-1]).settings)
                changed = ", ".join(name for name in old if old[name] != part[name])
                logger.warning("%s needs a restart for its new %s", settings.name, changed)
                settings = settings.model_copy(update=old)
            if running:
                free.remove(running)
            plan.append((settings, running))
        if not plan:
            raise SetupError("None of its models can be served without a restart.")
        return plan

    def _formats(
        self, models: Sequence[PipelineSettings], is_one_of_many: bool
    ) -> dict[str, ModelFormat]:
        files = {p.settings.location: p.model_format.files for p in self._pipelines.values()}
        unread = {s.location: s for s in models if s.location not in files}

        def read(settings: PipelineSettings) -> ModelFiles:
            with naming(settings, is_needed=is_one_of_many):
                return read_model_files(*settings.location)

        # Unlike an executor's, these threads do not keep the process from ending.
        with ThreadPool(min(_MOST_READERS, os.cpu_count() or 1)) as threads:
            files |= zip(unread, threads.imap(read, unread.values()), strict=True)
        formats = {}
        for settings in models:
            with naming(settings, is_needed=is_one_of_many):
                model_format = ModelFormat(settings, files[settings.location], waits=False)
            facts = {"model": settings.name}
            logger.info(
                "model: %s", settings.model, extra={"fields": facts | report.findings(model_format)}
            )
            for warning in report.warnings(model_format):
                logger.warning(warning, extra={"fields": facts})
            formats[settings.name] = model_format
        return formats


async def _start(engines: Sequence[Engine], serving: Collection[str], is_one_of_many: bool) -> None:
    """Those in this process start in turn, since each measures the memory that is free.

    A model that is `serving` keeps its old replicas until the new ones have been checked.
    """
    started = []
    try:
        for engine in engines:
            if engine.settings.is_in_process:
                started.append(engine)
                with naming(engine.settings, is_needed=is_one_of_many):
                    await engine.start()
        remote = [engine for engine in engines if engine not in started]
        started += remote
        await asyncio.gather(*(engine.start() for engine in remote))
        await asyncio.gather(*(e.wait_until_known() for e in remote if e.settings.name in serving))
    except BaseException:
        await asyncio.gather(*(engine.close() for engine in started), return_exceptions=True)
        raise
