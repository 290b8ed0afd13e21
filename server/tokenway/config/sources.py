"""Flags, `TOKENWAY_*` variables and the file of `--config`, made into one frozen configuration."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenway.config.keys import Key, KeyEntry, unnamed_keys
from tokenway.config.layers import (
    JSON_FIELDS,
    MODEL_FIELDS,
    SERVER_FIELDS,
    Layer,
    flag_of,
    given_layer,
    joined_engine_args,
    unknown_setting,
    validated,
)
from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.config.settings import (
    PipelineSettings,
)
from tokenway.config.text_files import read_yaml, typed
from tokenway.config.vllm_flags import (
    FIT_TO_MEMORY,
    REPLACED,
    VALUE_COUNTS,
    Flag,
    VllmFlags,
    find_flag,
    is_slip,
)
from tokenway.core.errors import SetupError

_QUOTAS = ("requests_per_minute", "tokens_per_minute", "tokens_per_day")


class ConfigFile:
    """Like vLLM's own, it may hold any flag at its top. There, a model's is for every model."""

    def __init__(self, path: Path | None) -> None:
        self.notes: list[str] = []
        content = read_yaml(path) if path else {}
        if content is None:
            raise SetupError(f"{path} is empty.")
        top = _mapping(content, str(path))
        for name in ("api_key", "api_key_file"):
            if top.get(name, 0) in (None, ""):
                raise SetupError(
                    f"{path}: `{name}` is empty. Fill it in, or leave it out if no key is needed."
                )
        self.models = [
            (where, self._layer(entry, where, MODEL_FIELDS))
            for where, entry in _entries(top, "models", "model", path)
        ]
        self.keys = [
            (where, _key_layer(entry, where))
            for where, entry in _entries(top, "keys", "name", path)
        ]
        self.top = self._layer(top, str(path), MODEL_FIELDS | SERVER_FIELDS | {"models", "keys"})

    def _layer(self, entry: dict[str, Any], where: str, own: frozenset[str]) -> Layer:
        values, theirs, place_of = {}, VllmFlags(notes=self.notes), _places_in(where)
        unknown = []
        for name, value in entry.items():
            word = "--" + name.replace("_", "-")
            is_for_vllm = name == "max_model_len" and value in FIT_TO_MEMORY
            if name in own and not is_for_vllm:
                if value is not None:
                    values[name] = typed(value) if name in JSON_FIELDS else value
                continue
            flag = find_flag(word)
            if name in SERVER_FIELDS or name == "keys":
                raise SetupError(f"{place_of(name)} is for the whole server: put it at the top.")
            value = typed(value)
            if not flag or not (flag.is_off or word.partition(".")[0] == f"--{flag.name}"):
                if advice := REPLACED.get(word[2:]):
                    raise SetupError(f"{place_of(name)}: vLLM no longer has it. {advice}")
                known = [*own, *(other.replace("-", "_") for other in VALUE_COUNTS)]
                unknown.append(f"{place_of(name)}: {unknown_setting(name, known)}")
                # An abbreviation is taken from a pasted line, but here it is likelier a slip.
                if flag or is_slip(name, [*known, *SERVER_FIELDS]) or value is None:
                    raise SetupError(unknown[-1])
                flag = Flag.unknown(word)
                if isinstance(value, bool):
                    is_off = flag.name.startswith("no-")
                    flag = Flag(flag.name.removeprefix("no-"), 0, is_off)
            if value is False and not flag.value_count:
                word = f"--{flag.name}" if flag.is_off else f"--no-{flag.name}"
                flag = flag._replace(is_off=not flag.is_off)
            try:
                if value is not None:
                    theirs.add(flag, word, _words(value) if flag.value_count else [])
            except SetupError as error:
                raise SetupError(f"{place_of(name)}: {error.message}") from None
        if misplaced := [name for name in theirs.settings if name not in own]:
            raise SetupError(
                f"{place_of(misplaced[0])} is for the whole server: put it at the top."
            )
        engine_args = joined_engine_args(
            [Layer(theirs.settings, place_of), Layer(values, place_of)]
        )
        return Layer(theirs.settings | values | engine_args, place_of, unknown)


def _places_in(where: str) -> Callable[[str], str]:
    return lambda name: f"{where}: `{name}`"


def _key_layer(entry: dict[str, Any], where: str) -> Layer:
    if entry.get("models", ()) is None:  # Taking its last model away must not give a key all.
        raise SetupError(f"{where}: `models` is empty. Write [] for none, or leave it out for all.")
    for name in _QUOTAS:
        if entry.get(name, 0) in (None, ""):
            raise SetupError(
                f"{where}: `{name}` is empty. Give a number, or leave it out for no limit."
            )
    return Layer({n: v for n, v in entry.items() if v is not None}, _places_in(where))


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _mapping(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise SetupError(f"{where} must be a mapping, with lines like `name: value`.")
    fields = {str(name).replace("-", "_"): value for name, value in content.items()}
    if len(fields) < len(content):
        raise SetupError(f"{where} has a setting twice, with dashes and with underscores.")
    return fields


def _entries(
    top: dict[str, Any], section: str, label: str, path: Path | None
) -> list[tuple[str, dict[str, Any]]]:
    """Each with the words by which a message finds it."""
    if section not in top:
        return []
    if not (isinstance(items := top[section], list) and items):
        raise SetupError(f"{path}: `{section}` must list at least one entry, each after a `-`.")
    entries = []
    for index, item in enumerate(items):
        entry = _mapping(item, where := f"{path}: {section}[{index}]")
        entries.append((f"{where} ({entry[label]})" if entry.get(label) else where, entry))
    return entries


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
