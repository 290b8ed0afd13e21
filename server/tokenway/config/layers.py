"""Settings come in layers, of which later ones win. A message names where a bad value came from."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from tokenway.config.server_settings import ServerSettings
from tokenway.config.settings import (
    MODEL_GROUPS,
    Adapter,
    SamplingDefaults,
)
from tokenway.config.values import Words
from tokenway.config.vllm_flags import nearest
from tokenway.core.errors import SetupError

S = TypeVar("S", bound=BaseModel)

MODEL_FIELDS = frozenset(name for group in MODEL_GROUPS for name in group.model_fields)
SERVER_FIELDS = frozenset(ServerSettings.model_fields)
OUR_FLAGS = frozenset(name.replace("_", "-") for name in MODEL_FIELDS | SERVER_FIELDS)
JSON_FIELDS = ("default_chat_template_kwargs", "override_generation_config")
_INNER_FIELDS: dict[str, type[BaseModel]] = {
    "override_generation_config": SamplingDefaults,
    "lora_modules": Adapter,
}


class Layer(NamedTuple):
    """Values from one place, and how a message names one of them."""

    values: Mapping[str, Any]
    place_of: Callable[[str], str]
    unknown: Sequence[str] = ()
    """A message for each flag among its `engine_args` that only vLLM could judge."""

    def only(self, names: Iterable[str]) -> "Layer":
        return self._replace(values={n: self.values[n] for n in names if n in self.values})


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return f"TOKENWAY_{name.upper()}"


def given_layer(flags: Mapping[str, Any], names: Iterable[str]) -> Layer:
    """Flags win over variables, and an empty variable is not set."""
    variables = {name.upper(): value for name, value in os.environ.items() if value}
    values = {n: variables[v] for n in names if (v := variable_of(n)) in variables}
    return Layer(
        values | {name: flags[name] for name in names if name in flags},
        lambda name: flag_of(name) if name in flags else variable_of(name),
    )


def validated(schema: type[S], layers: Sequence[Layer], whole: str = "") -> S:
    """Later layers win. `whole` is where a fault lies that belongs to no value."""
    try:
        return schema.model_validate({n: v for layer in layers for n, v in layer.values.items()})
    except ValidationError as error:
        fault = error.errors()[0]
    name, *inner = [*map(str, fault["loc"])] or [""]
    places = [layer.place_of(name) for layer in layers if name in layer.values]
    place = places[-1] if places else f"{whole}: `{name}`" if name else whole
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        known = _INNER_FIELDS[name] if inner else schema
        message = unknown_setting(str(fault["loc"][-1]), known.model_fields)
    steps = "".join(f"`{step}`: " for step in inner if not step.isdigit())
    lead = f"{place}: " if place else ""
    raise SetupError(f"{lead}{steps}{message}" + "." * (message[-1] not in ".?"))


def unknown_setting(name: str, known: Iterable[str]) -> str:
    guess = nearest(name, known)
    return "there is no such setting." + (f" Did you mean `{guess}`?" if guess else "")


class _EngineArgs(BaseModel):
    engine_args: Words = []


def joined_engine_args(layers: Sequence[Layer]) -> dict[str, list[str]]:
    """Those of all layers, since the engine itself lets a later flag win."""
    lists = [validated(_EngineArgs, [layer]).engine_args for layer in layers]
    return {"engine_args": [word for words in lists for word in words]} if any(lists) else {}
