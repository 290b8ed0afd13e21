"""A schema that has been read, and the check of a finished value against it."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenway.core.conversation import Json
from tokenway.grammars import checker
from tokenway.grammars.formats import CHECKED_FORMATS

_QUICK = 5_000_000
"""A weight times the length of a text. Below it, a check takes some milliseconds at most."""
_CPU_SECONDS, _WAIT_SECONDS = 2, 30
_WAITERS = ThreadPoolExecutor(4, thread_name_prefix="checks")


@dataclass(frozen=True, slots=True)
class Schema:
    definitions: list[Json | bool]
    """The root, and then what references lead to."""
    paths: list[str]
    """Where each of them stood."""
    weight: float
    """About what one character of a value can cost to check. It is infinite where none can tell."""

    @staticmethod
    def reference(place: int) -> str:
        return f"#/$defs/{place}"

    async def fault_in(self, text: str) -> str | None:
        """Why the text is no JSON value that fits, if it is none."""
        definitions = {str(place): each for place, each in enumerate(self.definitions)}
        task = (text, {"$ref": self.reference(0), "$defs": definitions}, CHECKED_FORMATS)
        if (self.weight + 50) * (len(text) + 500) < _QUICK:
            return checker.fault_in(*task)
        return await asyncio.get_running_loop().run_in_executor(_WAITERS, _in_a_process, task)


def _in_a_process(task: object) -> str | None:
    try:
        ended = subprocess.run(
            [sys.executable, "-P", checker.__file__, str(_CPU_SECONDS)],
            input=json.dumps(task).encode(),
            capture_output=True,
            timeout=_WAIT_SECONDS,
            start_new_session=True,  # Ctrl-C drains the server, and must not fail a check.
            check=True,
        )
    except subprocess.SubprocessError:
        return f"it could not be checked within {_CPU_SECONDS} seconds of CPU and 1 GiB"
    fault: str | None = json.loads(ended.stdout)
    return fault
