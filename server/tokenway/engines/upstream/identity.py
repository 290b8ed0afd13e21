"""Which model the replicas are to serve. Relatives share a vocabulary, so only names can tell."""

import logging
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tokenway.config.settings import PipelineSettings
from tokenway.engines.upstream.model_names import read_name

logger = logging.getLogger(__name__)


class Served(NamedTuple):
    """From a replica's /v1/models."""

    id: str
    root: str
    """The hub name or the folder that it was started with."""


class _Likeness(IntEnum):
    ANOTHER_MODEL = 0
    UNKNOWN = 1
    SERVED_AS_OURS = 2
    SAME_MODEL = 3
    SAME_NAME = 4


class ModelChoice:
    """Without `--upstream-model`, it is the replicas' model that is named most like ours."""

    def __init__(self, settings: PipelineSettings) -> None:
        self._settings = settings
        self._ours = read_name(settings.model, settings.name)
        self._likeness = _Likeness.UNKNOWN
        self._chosen: str | None = None

    def _how_alike(self, served: Served) -> _Likeness:
        our_names = (self._settings.model, self._settings.name)
        is_served_as_ours = served.id in our_names
        theirs = read_name(served.root, "" if is_served_as_ours else served.id)
        # Some servers give their served name as the root.
        is_vouched_for = served.root in our_names or (
            served.id == self._settings.model and theirs.abbreviates(self._ours)
        )
        if theirs.contradicts(self._ours) and not is_vouched_for:
            return _Likeness.ANOTHER_MODEL
        if theirs.last_part == self._ours.last_part:
            return _Likeness.SAME_NAME
        if theirs.is_same_as(self._ours):
            return _Likeness.SAME_MODEL
        return _Likeness.SERVED_AS_OURS if is_served_as_ours else _Likeness.UNKNOWN

    def update(self, well: Sequence[Served]) -> None:
        """The choice stays while any replica has it, and never moves to a less likely model."""
        self._likeness = max([self._likeness, *map(self._how_alike, well)])
        best = Counter(sorted(_short(s) for s in well if self._how_alike(s) == self._likeness))
        if best and self._chosen not in best:
            self._chosen = best.most_common(1)[0][0]
            if self._likeness == _Likeness.UNKNOWN and not self._settings.upstream_model:
                logger.warning(
                    "taking the replicas' %r to be %s", self._chosen, self._settings.model
                )

    def objection(self, served: Served) -> str | None:
        if named := self._settings.upstream_model:
            is_right = served.root in named or served.id in named
            wanted = " or ".join(named)
        elif self._how_alike(served) == _Likeness.ANOTHER_MODEL:
            is_right, wanted = False, self._settings.model
        else:
            is_right = _short(served) == self._chosen
            wanted = self._chosen or self._settings.model
        if is_right:
            return None
        alias = f" (as {served.id!r})" * (served.id != served.root)
        return (
            f"The replica serves another model: {served.root!r}{alias}, not {wanted!r}. "
            "If it belongs here, name every such model with --upstream-model."
        )


def _short(served: Served) -> str:
    return read_name(served.root).last_part
