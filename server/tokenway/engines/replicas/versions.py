"""Which version of the weights a model's replicas are to have.

Gateways share no state, so each tells from the replicas what another gateway has done.
"""

import re
from collections import Counter
from collections.abc import Iterable

from tokenway.engines.control import FIRST_VERSION, NO_VERSION

_UNNAMED = (None, FIRST_VERSION, NO_VERSION)


class Versions:
    def __init__(self) -> None:
        self.current: str | None = None
        """None until any replica has had an update."""
        self._rivals: set[str] | None = None
        """The last that was declared, and those that may be later. Before any, all may be."""
        self._seen: set[str] = set()

    def declare(self, version: str) -> None:
        self.current, self._rivals = version, {version}
        self._seen.add(version)

    def note_change(self, old: str | None, new: str | None, *, is_served: bool) -> bool:
        """Returns whether a replica's change shows an update, and not a restart or a catching up.

        `is_served` says whether any replica that is up has the current version.
        """
        if old is None or new is None or new in _UNNAMED or new == self.current:
            return False
        if is_update := self.current in (None, old) or not (is_served or new in self._seen):
            self.declare(new)
        elif self._rivals and not (new in self._seen or _is_earlier(new, self.current)):
            self._rivals.add(new)  # Two updates may have fallen between two checks.
        return is_update

    def guess(self, versions: Iterable[str | None]) -> None:
        """Where their order is unknown: the one that most replicas have, or else the highest."""
        named = [version for version in versions if version and version not in _UNNAMED]
        if counts := Counter(v for v in named if self._rivals is None or v in self._rivals):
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


def _is_earlier(version: str, other: str | None) -> bool:
    """As far as their names tell, which is when they differ only in numbers."""
    is_alike = re.split(r"\d+", version) == re.split(r"\d+", other or "")
    return is_alike and _in_order(version) < _in_order(other or "")


def _in_order(version: str) -> str:
    """So that `step-10` comes after `step-9`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), version)
