"""The served models, by name. A reload makes a new catalogue, while requests hold the old one."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from operator import attrgetter
from typing import Any, Self
from urllib.parse import quote

from tokenway.config.limits import Limits
from tokenway.config.settings import PipelineSettings, is_pattern
from tokenway.core.adjustments import STRICT_NOTE, Adjustments
from tokenway.core.errors import InvalidRequest, SetupError, UnknownModel
from tokenway.engines.base import NoEngine
from tokenway.formats.model_format import PURPOSES, ModelFormat, Purpose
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
                defaults = thinking_fields(pipeline.model_format, kwargs, Adjustments(strict=True))
        except InvalidRequest as error:
            cause = error.message.removesuffix(STRICT_NOTE)
            raise SetupError(f"`default_chat_template_kwargs`: {cause}") from None
        return cls(settings.names, pipeline, settings.model, defaults)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def purpose(self) -> Purpose:
        return self.pipeline.model_format.purpose

    def matches(self, name: str) -> bool:
        return any(matches(name, own) for own in self.names)

    def adapters(self) -> Iterator[Self]:
        """Those that the engine has just now. Replicas gain and lose them while they run."""
        for name, path in self.pipeline.engine.adapters.items():
            yield replace(self, names=[name], root=path, adapter=name)

    def reply_context(self, *, replays: bool = False) -> ReplyContext:
        settings, vocabulary = self.pipeline.settings, self.pipeline.model_format.vocabulary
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
    def without_engine(cls, settings: PipelineSettings, model_format: ModelFormat) -> Self:
        """For rendering and parsing. Its one model answers to any name."""
        served = ServedModel.of(Pipeline(settings, model_format, NoEngine(settings, model_format)))
        return cls([replace(served, names=[served.name, "*"])])

    def visible(self, caller: Caller) -> list[ServedModel]:
        """A key that may use a model may not for that use its adapters, which others trained."""
        if caller.model:
            return [model] if (model := self._named(caller.model, caller)) else []
        adapters: dict[str, ServedModel] = {}
        for model in self.models:
            for adapter in model.adapters():
                if adapter.name not in self._by_name:
                    adapters.setdefault(adapter.name, adapter)
        return [m for m in (*self.models, *adapters.values()) if caller.may_use(m.names)]

    def find(
        self,
        name: str | None,
        caller: Caller,
        purposes: Collection[Purpose] = PURPOSES,
        *,
        depends_on: Callable[[ServedModel], object] = attrgetter("name"),
    ) -> ServedModel:
        """The model that the request or its base URL names, or else the only one that can answer.

        Several count as one if they are equal in what the answer `depends_on`.
        """
        wanted = caller.model or name
        model = self._named(wanted, caller) if wanted else self._only(caller, purposes, depends_on)
        if model is None:
            # The same for one that others may use, whose name is no business of this caller's.
            lack = f"The model {wanted!r} does not exist here. " if wanted else ""
            usable = _listed(self.visible(replace(caller, model=None))) or "no model"
            raise UnknownModel(f"{lack}You can use: {usable}.", "model")
        if caller.model and name and not self._answers_to(model, name):
            raise InvalidRequest(
                f"The URL names the model {model.name!r}, but `model` is {name!r}. "
                "Make them agree, or leave one out.",
                "model",
            )
        if model.purpose not in purposes:
            raise InvalidRequest(
                f"The model {model.name!r} cannot serve this route. Use {_ROUTES[model.purpose]}.",
                "model",
            )
        return model

    def check_adapter_name(self, name: str, base: ServedModel) -> None:
        if (owner := self._exactly_named(name)) and not (
            owner.adapter and owner.pipeline is base.pipeline
        ):
            raise InvalidRequest(f"{name!r} is the name of another model here.", "lora_name")

    def _named(self, name: str, caller: Caller) -> ServedModel | None:
        if model := self._exactly_named(name):
            return model if caller.may_use(model.names) else None
        for model in self.models:
            if model.matches(name) and caller.may_use(model.names):
                return model
        return None

    def _exactly_named(self, name: str) -> ServedModel | None:
        return self._by_name.get(name) or self._adapter(name)

    def _adapter(self, name: str) -> ServedModel | None:
        bases = (model for model in self.models if name in model.pipeline.engine.adapters)
        return next((a for base in bases for a in base.adapters() if a.name == name), None)

    def _answers_to(self, model: ServedModel, name: str) -> bool:
        owner = self._exactly_named(name)
        return owner.name == model.name if owner else model.matches(name)

    def _only(
        self,
        caller: Caller,
        purposes: Collection[Purpose],
        depends_on: Callable[[ServedModel], object],
    ) -> ServedModel | None:
        """If none has one of the purposes, the first, so that the caller learns its route."""
        models = self.visible(caller)
        # An adapter is asked for by name, so loading one does not break its model's clients.
        bases = {model.pipeline for model in models if not model.adapter}
        fitting = [
            model
            for model in models
            if model.purpose in purposes and not (model.adapter and model.pipeline in bases)
        ]
        if any(depends_on(model) != depends_on(fitting[0]) for model in fitting[1:]):
            raise InvalidRequest(
                f"The request names no model, and several could answer: {_listed(fitting)}. "
                "Send one as `model`, or put /models/NAME/ before the route, as in "
                f"/models/{quote(fitting[0].name)}/v1.",
                "model",
            )
        # A reply may state the context's length, and the shortest holds for all.
        shortest = min(fitting, key=lambda m: m.pipeline.context_length or inf, default=None)
        return shortest or next(iter(models), None)


def _listed(models: Sequence[ServedModel]) -> str:
    names = [repr(model.name) for model in models[:_MOST_LISTED]]
    return ", ".join(names) + ", ..." * (len(models) > _MOST_LISTED)
