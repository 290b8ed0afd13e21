"""The script file: which tokens a request emits, and how fast."""

import json
import time
from collections.abc import Callable, Iterator
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any

CRASH = -1
"""A scripted token id that makes the forward pass raise, which kills the engine."""

PROSE = (
    "The river rose slowly through the night, and by morning the lower road was closed. "
    "Nobody in the village seemed surprised; they had moved the boats on Tuesday.\n\n"
)

Script = str | list[int]


class ScriptFile:
    """A JSON file, read again whenever it changes. A missing file means "all defaults"."""

    def __init__(self, path: Path, encode: Callable[[str], list[int]]) -> None:
        self._path = path
        self._encode = encode
        self._stamp: tuple[int, int, int] | None = None
        self._data: dict[str, Any] = {}

    def refresh(self) -> None:
        try:
            stat = self._path.stat()
        except FileNotFoundError:
            self._stamp, self._data = None, {}
            return
        stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
        if stamp != self._stamp:
            self._stamp, self._data = stamp, json.loads(self._path.read_bytes())

    @property
    def step_seconds(self) -> float:
        rate = self._data.get("steps_per_second")
        return 1 / rate if rate else 0.0

    @property
    def tokens_per_step(self) -> int:
        return int(self._data.get("tokens_per_step", 1))

    def hold_up_first_step(self) -> None:
        time.sleep(self._data.get("first_step_waits", 0))
        end = time.monotonic() + self._data.get("first_step_computes", 0)
        while time.monotonic() < end:
            pass

    def tokens(self, seed: int | None, eos: int, prompt: list[int]) -> Iterator[int]:
        """The seed's script and then EOS, or else the default script in a loop."""
        script = self._data.get("scripts", {}).get(str(seed))
        if script is None:
            return cycle(self._ids(self._data.get("default") or PROSE))
        ids = self._ids(script)
        if self._data.get("resume"):
            ids = ids[_already_written(ids, prompt) :]
        return chain(ids, repeat(eos))

    def _ids(self, script: Script) -> list[int]:
        return self._encode(script) if isinstance(script, str) else script


def _already_written(script: list[int], prompt: list[int]) -> int:
    """The length of the longest start of the script that the prompt ends with."""
    lengths = range(min(len(script), len(prompt)), 0, -1)
    return next((length for length in lengths if prompt[-length:] == script[:length]), 0)
