"""Sorts the words of a line that may have been written for `vllm serve`."""

import json
import os
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from tokenway.config.layers import JSON_FIELDS, flag_of
from tokenway.config.vllm_flag_names import MANY, VALUE_COUNTS
from tokenway.config.vllm_flags import FIT_TO_MEMORY, VllmFlags, find_flag, is_flag, nearest
from tokenway.core.errors import SetupError

_TAKE_JSON = [flag_of(name) for name in JSON_FIELDS]


def sort_words(
    words: Sequence[str], switches: Collection[str], with_values: Collection[str]
) -> tuple[list[str], VllmFlags]:
    """Returns the words for our own flags, in our spelling, and what the others amount to."""
    ours: list[str] = []
    theirs, left = VllmFlags(), deque(words)
    dotted: dict[str, dict[str, Any]] = {}
    # Before MODEL, a flag for a list takes one value, or it would take MODEL too.
    has_model = "TOKENWAY_MODEL" in os.environ or any(w.startswith("--config") for w in words)
    while left:
        if not is_flag(word := left.popleft()):
            ours.append(word)
            has_model = True
            continue
        written, has_value, value = word.partition("=")
        name, _, keys = written.replace("_", "-").partition(".")
        flag = find_flag(written)
        if name not in switches and name not in with_values and flag and not flag.is_off:
            name = f"--{flag.name}"  # It may be an abbreviation of one of ours.
        if name in switches:
            ours.append(name + has_value + value)
            continue
        if not (flag or name in with_values):
            raise _unknown(written, [*switches, *with_values])
        count = flag.value_count if flag else 1
        values = [value] if has_value else []
        while (
            left
            and not is_flag(left[0])
            and (len(values) < abs(count) or (count == MANY and has_model))
        ):
            values.append(left.popleft())
        if name == "--model" and values:
            ours += values
            has_model = True
        elif name in _TAKE_JSON and keys and values:
            _set(dotted.setdefault(name, {}), written.split(".")[1:], values[0])
        elif name in with_values and not (
            name == "--max-model-len" and {*values} & {*FIT_TO_MEMORY}
        ):
            ours += [f"{name}={value}" for value in values] or [name]
        elif flag:
            theirs.add(flag, written, values)
    return [*ours, *(f"{name}={json.dumps(value)}" for name, value in dotted.items())], theirs


def _set(target: dict[str, Any], keys: Sequence[str], value: Any) -> None:
    """For `--flag.key.inner value`."""
    with suppress(ValueError):
        value = json.loads(value)
    for key in keys[:-1]:
        target = target.setdefault(key, {})
    target[keys[-1]] = value


def _unknown(flag: str, ours: Sequence[str]) -> SetupError:
    guess = nearest(flag, [*ours, *(f"--{name}" for name in VALUE_COUNTS)])
    return SetupError(
        f"Neither tokenway nor vLLM 0.35 has the flag {flag}."
        + (f" Did you mean {guess}?" if guess else "")
        + " If your engine has it, put it after --."
    )
