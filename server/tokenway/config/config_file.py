"""The file of `--config`, as layers of settings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenway.config.layers import (
    JSON_FIELDS,
    MODEL_FIELDS,
    SERVER_FIELDS,
    Layer,
    joined_engine_args,
    unknown_setting,
)
from tokenway.config.vllm_flags import (
    FIT_TO_MEMORY,
    REPLACED,
    VALUE_COUNTS,
    Flag,
    VllmFlags,
    find_flag,
    is_slip,
)
from tokenway.config.yaml_file import read_yaml, typed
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
