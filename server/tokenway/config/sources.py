"""Flags, `TOKENWAY_*` variables and the file of `--config`, made into one frozen configuration."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenway.config.config_file import ConfigFile
from tokenway.config.keys import Key, KeyEntry, unnamed_keys
from tokenway.config.layers import (
    MODEL_FIELDS,
    SERVER_FIELDS,
    Layer,
    flag_of,
    given_layer,
    joined_engine_args,
    validated,
)
from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.config.settings import (
    PipelineSettings,
)
from tokenway.core.errors import SetupError


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    models: Sequence[PipelineSettings]
    keys: Sequence[Key] = ()
    stamps: Mapping[Path, object] = field(default_factory=dict)
    """The files that it was read from, as they were then."""
    notes: Sequence[str] = ()
    """For the log."""


def stamps_of(paths: Iterable[Path | None]) -> dict[Path, object]:
    """What changes when a file is written or, as Kubernetes does it, a link to it is replaced."""
    stamps: dict[Path, object] = dict.fromkeys(filter(None, paths))
    for path in stamps:
        with suppress(OSError):
            found = path.stat()
            stamps[path] = (
                (found.st_ino, found.st_ctime_ns, found.st_size) if path.is_file() else ()
            )
    return stamps


@dataclass(frozen=True)
class Sources:
    """What the command line said. The files that it names are read anew by each `load`."""

    flags: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None
    notes: Sequence[str] = ()
    unknown: Sequence[str] = ()
    """As in a `Layer`."""

    def load(self) -> Config:
        stamps = stamps_of([self.path])
        file = ConfigFile(self.path)
        given = given_layer(self.flags, SERVER_FIELDS | MODEL_FIELDS)._replace(unknown=self.unknown)
        shared = [file.top, given]
        server = validated(ServerSettings, [layer.only(SERVER_FIELDS) for layer in shared])
        models = _models(file, given, server)
        entries = [(where, validated(KeyEntry, [layer], where)) for where, layer in file.keys]
        stamps |= stamps_of([server.api_key_file, *(entry.key_file for _, entry in entries)])
        stamps |= stamps_of(model.upstream_api_key_file for model in models)
        return Config(server, models, _keys(entries, server), stamps, [*self.notes, *file.notes])


def _models(file: ConfigFile, given: Layer, server: ServerSettings) -> list[PipelineSettings]:
    top, given = file.top.only(MODEL_FIELDS), given.only(MODEL_FIELDS)
    shared = top.only(MODEL_FIELDS - {"model"})
    if "model" in given.values:  # The flags then describe that model, and no other.
        stacks = [("", [top, given]), *((where, [shared, entry]) for where, entry in file.models)]
    else:
        stacks = [("", [top, given])] if "model" in top.values else []
        stacks += [(where, [shared, entry, given]) for where, entry in file.models]
    if not stacks:
        raise SetupError("Name a MODEL, or list `models` in the file of --config.")
    limits = {name: getattr(server, name) for name in Limits.model_fields}
    models, first_use = [], dict[str, str]()
    for where, layers in stacks:
        derived = Layer(limits | joined_engine_args(layers), flag_of)
        models.append(model := validated(PipelineSettings, [*layers, derived], where))
        _check_unknown_flags(model, layers)
        entry_name = where or model.model
        for name in (*model.names, *(adapter.name for adapter in model.lora_modules)):
            if name in first_use:
                raise SetupError(
                    f"{entry_name}: `served_model_name`: {name!r} is taken by {first_use[name]}."
                )
            first_use[name] = entry_name
    return models


def _check_unknown_flags(model: PipelineSettings, layers: Sequence[Layer]) -> None:
    """Only where the engine may be vLLM is there a parser to tell a new flag from a slip."""
    unknown = next((message for layer in layers for message in layer.unknown), None)
    if unknown and model.upstream:
        raise SetupError(f"{unknown} If it is vLLM's, give it to `vllm serve` on the replicas.")
    if unknown and model.engine not in ("auto", "vllm"):
        raise SetupError(
            f"{unknown} If it is vLLM's, leave it out: with --engine {model.engine}, nothing can "
            "tell whether it would change the results."
        )


def _keys(entries: Sequence[tuple[str, KeyEntry]], server: ServerSettings) -> list[Key]:
    keys = unnamed_keys(server)
    names, digests = {key.name for key in keys}, {key.digest: "--api-key" for key in keys}
    for where, entry in entries:
        try:
            key = entry.read()
        except SetupError as error:
            raise SetupError(f"{where}: {error.message}") from None
        if key.name in names:
            raise SetupError(f"{where}: `name`: an earlier key has that name.")
        if key.digest in digests:
            raise SetupError(f"{where}: `key`: it is the same as that of {digests[key.digest]}.")
        names.add(key.name)
        digests[key.digest] = repr(key.name)
        keys.append(key)
    return keys
