"""Sorts the words of a line that may have been written for `vllm serve`."""

import json
import os
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenway.config.layers import JSON_FIELDS, flag_of
from tokenway.config.values import read_count
from tokenway.config.vllm_flag_names import MANY, VALUE_COUNTS
from tokenway.config.vllm_flags import (
    FIT_TO_MEMORY,
    REPLACED,
    Flag,
    VllmFlags,
    find_flag,
    is_flag,
    nearest,
)
from tokenway.core.errors import SetupError

_TAKE_JSON = [flag_of(name) for name in JSON_FIELDS]
_NEAREST_LOG_LEVEL = {"critical": "error", "notset": "debug"}


@dataclass
class SortedLine:
    words: list[str] = field(default_factory=list)
    """For our own parser, in our spelling."""
    engine_args: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """For the log."""
    hub_token: str | None = None
    fits_to_memory: bool = False
    """The engine is to choose the context length, whatever a variable or a file says."""


@dataclass
class _Given:
    """A flag on the line."""

    written: str
    name: str
    """In full and with dashes, without any `.key`."""
    in_vllm: Flag | None
    values: list[str]


def sort_words(
    words: Sequence[str], switches: Collection[str], with_values: Collection[str]
) -> SortedLine:
    """`switches` and `with_values` are our own flags."""
    models, flags = _group(words, switches, with_values)
    lengths = [given for given in flags if given.name == "--max-model-len"]
    theirs = VllmFlags()
    line = SortedLine(models, notes=theirs.notes)
    dotted: dict[str, dict[str, Any]] = {}
    for given in flags:
        name, values = given.name, given.values
        if name == "--max-model-len" and given is not lengths[-1]:
            continue  # The last wins, as in vLLM, though they may be bound for different parsers.
        if name == "--max-model-len" and values[0].lower() in FIT_TO_MEMORY:
            line.fits_to_memory = True
            line.engine_args += [name, values[0]]
        elif name == "--hf-token":
            line.hub_token = values[0] if values else None
        elif name == "--log-level":
            line.words.append(f"{name}={_NEAREST_LOG_LEVEL.get(values[0].lower(), values[0])}")
        elif name in _TAKE_JSON and "." in given.written:
            _set(dotted.setdefault(name, {}), given.written, values[0])
        elif name in switches or name in with_values:
            line.words += [f"{name}={value}" for value in values] or [name]
        elif given.in_vllm:
            theirs.add(given.in_vllm, given.written, values)
            line.engine_args += theirs.settings.pop("engine_args", ())
            line.words += _as_words(theirs.settings)
            theirs.settings.clear()
    line.words += [f"{name}={json.dumps(value)}" for name, value in dotted.items()]
    return line


def _group(
    words: Sequence[str], switches: Collection[str], with_values: Collection[str]
) -> tuple[list[str], list[_Given]]:
    """Returns the words that name a model, and the flags with their values."""
    models, flags, left = [], [], deque(words)
    while left:
        if not is_flag(word := left.popleft()):
            models.append(word)
            continue
        written, has_value, value = word.partition("=")
        given = _recognise(written, {*switches, *with_values})
        count = given.in_vllm.value_count if given.in_vllm else int(given.name in with_values)
        if has_value and not count and given.name != "--help":
            raise SetupError(f"{written} takes no value.")
        given.values = [value] if has_value and count else []
        while left and not (has_value or is_flag(left[0]) or len(given.values) == count):
            given.values.append(left.popleft())
        # Alone, --hf-token stands for the saved login, which is used anyway.
        if count and not given.values and given.name != "--hf-token":
            raise SetupError(f"{written} needs a value.")
        if given.name == "--model":
            models += given.values
        else:
            flags.append(given)
    return models or _model_in_a_list(flags), flags


def _model_in_a_list(flags: Sequence[_Given]) -> list[str]:
    """In `--api-key KEY MODEL`, the flag has taken one word too many."""
    if os.environ.get("TOKENWAY_CONFIG") or any(given.name == "--config" for given in flags):
        return []
    for given in flags:
        if given.in_vllm and given.in_vllm.value_count == MANY and len(given.values) > 1:
            return [given.values.pop()]
    return []


def _recognise(written: str, ours: Collection[str]) -> _Given:
    name = written.partition(".")[0].replace("_", "-")
    flag = find_flag(written)
    if name in ours:  # A whole name of ours may also be the start of one of vLLM's.
        flag = flag if flag and name == f"--{flag.name}" else None
    elif flag:
        name = f"--no-{flag.name}" if flag.is_off else f"--{flag.name}"
    else:
        raise _unknown(name, ours)
    if name in ours and "." in written and name not in _TAKE_JSON:
        raise SetupError(f"{name} has no keys, so {written} means nothing.")
    return _Given(written, name, flag, [])


def _as_words(settings: dict[str, Any]) -> list[str]:
    return [
        f"{flag_of(name)}={item}"
        for name, value in settings.items()
        for item in (value if isinstance(value, list) else [value])
    ]


def _set(target: dict[str, Any], written: str, text: str) -> None:
    """For `--flag.key.inner value`, and `--flag.key+ a,b`, which adds to a list."""
    *outer, last = written.removesuffix("+").split(".")[1:]
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if written.endswith("+"):
        earlier = target.get(last)
        target[last] = (earlier if isinstance(earlier, list) else []) + text.split(",")
        return
    try:
        target[last] = json.loads(text)
    except ValueError:
        target[last] = read_count(text)


def _unknown(flag: str, ours: Collection[str]) -> SetupError:
    name = flag.lstrip("-")
    if name in REPLACED:
        return SetupError(f"vLLM 0.35 no longer has {flag}. {REPLACED[name]}")
    guess = nearest(name, [*(own.lstrip("-") for own in ours), *VALUE_COUNTS], cutoff=0.75)
    return SetupError(
        f"Neither tokenway nor vLLM 0.35 has the flag {flag}."
        + (f" Did you mean --{guess}?" if guess else "")
        + " If your engine has it, put it after --."
    )
