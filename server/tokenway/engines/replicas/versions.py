"""Which version of the weights a model's replicas are to have.

Gateways share no state, so each tells from the replicas what another gateway has done.
"""

import re
import time
from collections import Counter
from collections.abc import Iterable

from tokenway.engines.control import FIRST_VERSION, NO_VERSION

_UNNAMED = (None, FIRST_VERSION, NO_VERSION)


class Versions:
    def __init__(self) -> None:
        self.current: str | None = None
        """None until any replica has had an update."""
        self.since = 0.0
        """When it was declared, on the monotonic clock."""
        self._is_a_guess = True
        self._seen: set[str] = set()

    def declare(self, version: str) -> None:
        self.current, self.since, self._is_a_guess = version, time.monotonic(), False
        self._seen.add(version)

    def note_change(self, old: str | None, new: str | None, *, was_behind: bool) -> bool:
        """Returns whether a replica's change shows an update, and not a restart or a catching up.

        `was_behind` says whether it is known to have lacked a version that another still serves.
        """
        if old is None or new is None or new in _UNNAMED or new == self.current:
            return False
        if is_update := self.current in (None, old) or not (was_behind or new in self._seen):
            self.declare(new)
        return is_update

    def guess(self, versions: Iterable[str | None]) -> None:
        """Before any update is seen: the one that most replicas have, or else the highest."""
        counts = Counter(version for version in versions if version and version not in _UNNAMED)
        if self._is_a_guess and counts:
            self.current = max(counts, key=lambda version: (counts[version], _in_order(version)))
            self._seen.update(counts)

    def lag(self, version: str | None) -> str | None:
        """Why a replica with this version must stay out, if it must."""
        if version == NO_VERSION:
            return "The replica has half a checkpoint, and needs a whole one."
        if self.current in (None, version):
            return None
        return (
            f"The replica has the weights {version!r}, and the current ones are {self.current!r}."
        )


def _in_order(version: str) -> str:
    """So that `step-10` comes after `step-9`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), version)
