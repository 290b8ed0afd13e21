"""The served models, by name. A reload makes a new catalogue, while requests hold the old one."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tokenway.config.limits import Limits
from tokenway.config.settings import PipelineSettings, is_pattern
from tokenway.core.adjustments import STRICT_NOTE, Adjustments
from tokenway.core.errors import InvalidRequest, SetupError, UnknownModel
from tokenway.engines.base import NoEngine
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.purpose import PURPOSES, Purpose
from tokenway.gateway.callers import Caller, matches
from tokenway.pipeline.pipeline import Pipeline
from tokenway.protocols.seen_items import SeenItems
from tokenway.protocols.thinking import thinking_fields
from tokenway.protocols.writer import ReplyContext

_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rank": "/v1/rerank",
}
_MOST_LISTED = 20


@dataclass(frozen=True, slots=True)
class ServedModel:
    names: Sequence[str]
    """The first is the one in replies, metrics and usage."""
    pipeline: Pipeline
    root: str
    template_defaults: Mapping[str, Any] | None = None
    adapter: str | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        settings, defaults = pipeline.settings, None
        try:
            if kwargs := settings.default_chat_template_kwargs:
                defaults = thinking_fields(pipeline.model, kwargs, Adjustments(strict=True))
        except InvalidRequest as error:
            cause = error.message.removesuffix(STRICT_NOTE)
            raise SetupError(f"`default_chat_template_kwargs`: {cause}") from None
        return cls(settings.names, pipeline, settings.model, defaults)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def purpose(self) -> Purpose:
        return self.pipeline.model.purpose

    def adapters(self) -> Iterator[Self]:
        """Those that the engine has just now. Replicas gain and lose them while they run."""
        for name, path in self.pipeline.engine.adapters.items():
            yield replace(self, names=[name], root=path, adapter=name)

    def reply_context(self, *, replays: bool = False) -> ReplyContext:
        settings, vocabulary = self.pipeline.settings, self.pipeline.model.vocabulary
        return ReplyContext(
            self.name,
            vocabulary,
            settings,
            replays,
            settings.enable_force_include_usage,
            settings.truncation,
            settings.open_responses,
        )


class Catalogue:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = models
        self.limits: Limits = models[0].pipeline.settings
        """They are the same for all models, since a body is read before its model is known."""
        self.seen_items = SeenItems(models[0].pipeline.settings.token_cache_bytes)
        self._by_name = {n: model for model in models for n in model.names if not is_pattern(n)}

    @classmethod
    def without_engine(cls, settings: PipelineSettings, model: ModelFormat) -> Self:
        """For rendering and parsing. Its one model answers to any name."""
        served = ServedModel.of(Pipeline(settings, model, NoEngine(settings, model)))
        return cls([replace(served, names=[served.name, "*"])])

    def visible(self, caller: Caller) -> list[ServedModel]:
        """A key that may use a model may not for that use its adapters, which others trained."""
        adapters: dict[str, ServedModel] = {}
        for model in self.models:
            for adapter in model.adapters():
                if adapter.name not in self._by_name:
                    adapters.setdefault(adapter.name, adapter)
        return [m for m in (*self.models, *adapters.values()) if caller.may_use(m.names)]

    def find(
        self, name: str | None, caller: Caller, purposes: Collection[Purpose] = PURPOSES
    ) -> ServedModel:
        """Without a name, the caller's first model that has one of the purposes."""
        model = self._named(name, caller) if name else self._default(caller, purposes)
        if model is None:
            # The same for one that others may use, whose name is no business of this caller's.
            names = [repr(model.name) for model in self.visible(caller)]
            listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
            lack = f"The model {name!r} does not exist here. " if name else ""
            raise UnknownModel(f"{lack}You can use: {listed or 'no model'}.", "model")
        if model.purpose not in purposes:
            raise InvalidRequest(
                f"The model {model.name!r} cannot serve this route. Use {_ROUTES[model.purpose]}.",
                "model",
            )
        return model

    def _named(self, name: str, caller: Caller) -> ServedModel | None:
        if model := self._by_name.get(name) or self._adapter(name):
            return model if caller.may_use(model.names) else None
        for model in self.models:
            if any(matches(name, own) for own in model.names) and caller.may_use(model.names):
                return model
        return None

    def _adapter(self, name: str) -> ServedModel | None:
        bases = (model for model in self.models if name in model.pipeline.engine.adapters)
        return next((a for base in bases for a in base.adapters() if a.name == name), None)

    def _default(self, caller: Caller, purposes: Collection[Purpose]) -> ServedModel | None:
        models = self.visible(caller)
        fitting = (model for model in models if model.purpose in purposes)
        return next(fitting, models[0] if models else None)
