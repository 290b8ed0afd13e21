"""Sorts the words of a line that may have been written for `vllm serve`."""

import json
import os
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenway.config.engine_flags import MANY
from tokenway.config.layers import JSON_FIELDS, flag_of
from tokenway.config.values import read_count
from tokenway.config.vllm_flags import (
    FIT_TO_MEMORY,
    REPLACED,
    VALUE_COUNTS,
    Flag,
    VllmFlags,
    did_you_mean,
    find_flag,
    is_flag,
    is_slip,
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
    unknown: list[str] = field(default_factory=list)
    """What to say of each flag that only vLLM could judge, if the engine is another."""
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
    unknown: str | None = None
    """What to say of it, if we do not know it."""


def sort_words(
    words: Sequence[str], switches: Collection[str], with_values: Collection[str]
) -> SortedLine:
    """`switches` and `with_values` are our own flags."""
    models, flags = _group(words, switches, with_values)
    lengths = [given for given in flags if given.name == "--max-model-len"]
    theirs = VllmFlags()
    unknown = [given.unknown for given in flags if given.unknown]
    line = SortedLine(models, notes=theirs.notes, unknown=unknown)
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
        if count and not given.values and given.name != "--hf-token" and not given.unknown:
            raise SetupError(f"{written} needs a value.")
        if given.name == "--model":
            models += given.values
        else:
            flags.append(given)
    return models or _model_in_a_list(flags), flags


def _model_in_a_list(flags: Sequence[_Given]) -> list[str]:
    """In `--api-key KEY MODEL` and `--some-switch MODEL`, the flag has taken one word too many.

    A wrong choice leaves an unknown flag without its value, which vLLM's parser refuses.
    """
    has_file = os.environ.get("TOKENWAY_CONFIG") or any(given.name == "--config" for given in flags)
    is_open = [given for given in flags if given.in_vllm and given.in_vllm.value_count == MANY]
    longer = [given for given in is_open if len(given.values) > 1]
    if has_file:
        choices = [given for given in longer if given.unknown and _is_place(given.values[-1])]
    else:
        lone = [given for given in is_open if given.unknown and len(given.values) == 1]
        lone = [] if os.environ.get("TOKENWAY_MODEL") else lone
        choices = [given for given in (*longer, *lone) if _is_place(given.values[-1])]
        choices += [given for given in longer if not given.values[-1].isdigit()]
    return [choices[0].values.pop()] if choices else []


def _is_place(word: str) -> bool:
    """Whether it looks like a hub model's name or a folder."""
    return ("/" in word and not re.search(r"[={]", word)) or os.path.isdir(word)  # noqa: PTH112


def _recognise(written: str, ours: Collection[str]) -> _Given:
    name = written.partition(".")[0].replace("_", "-")
    flag = find_flag(written)
    if name in ours:  # A whole name of ours may also be the start of one of vLLM's.
        flag = flag if flag and name == f"--{flag.name}" else None
    elif flag:
        name = f"--no-{flag.name}" if flag.is_off else f"--{flag.name}"
    else:
        return _unknown(written, name, ours)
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


def _unknown(written: str, flag: str, ours: Collection[str]) -> _Given:
    name, known = flag.lstrip("-"), [*(own.lstrip("-") for own in ours), *VALUE_COUNTS]
    if name in REPLACED:
        raise SetupError(f"vLLM no longer has {flag}. {REPLACED[name]}")
    message = f"tokenway does not know the flag {flag}.{did_you_mean(flag, known)}"
    if is_slip(name, known):
        raise SetupError(f"{message} If your engine has it, put it after --.")
    return _Given(written, flag, Flag.unknown(written), [], message)
