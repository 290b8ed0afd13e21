"""Which model the replicas are to serve. Relatives share a vocabulary, so only names can tell."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tokenway.config.settings import PipelineSettings

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r".*models--[^/]+?--([^/]+)/snapshots/.*")


class Served(NamedTuple):
    """From a replica's /v1/models."""

    id: str
    root: str
    """The hub name or the folder that it was started with."""


def _short(model: str) -> str:
    """The same for a hub model and for a copy of it in a folder of that name."""
    return _HUB_CACHE.sub(r"\1", model).rstrip("/").rpartition("/")[2].casefold()


class ModelChoice:
    """Without `--upstream-model`, it is the replicas' model that is named most like ours."""

    def __init__(self, settings: PipelineSettings) -> None:
        self._settings = settings
        self._likeness = 0
        self._chosen: str | None = None

    def _how_alike(self, served: Served) -> int:
        model = self._settings.model
        if _short(served.root) == _short(model):
            return 3
        is_variant = _short(served.root).startswith(_short(model))  # Quantised, say.
        if served.id in (model, self._settings.name) or is_variant:
            return 2
        return 0 if _HUB_NAME.fullmatch(served.root) and _HUB_NAME.fullmatch(model) else 1

    def update(self, well: Sequence[Served]) -> None:
        """The choice stays while any replica has it, and never moves to a less likely model."""
        self._likeness = max([1, self._likeness, *map(self._how_alike, well)])
        best = Counter(sorted(_short(s.root) for s in well if self._how_alike(s) == self._likeness))
        if best and self._chosen not in best:
            self._chosen = best.most_common(1)[0][0]
            if self._likeness == 1 and not self._settings.upstream_model:
                logger.warning(
                    "taking the replicas' %r to be %s", self._chosen, self._settings.model
                )

    def objection(self, served: Served) -> str | None:
        if named := self._settings.upstream_model:
            is_right = served.root in named or served.id in named
            wanted = " or ".join(named)
        else:
            is_right = _short(served.root) == self._chosen
            wanted = self._chosen or self._settings.model
        if is_right:
            return None
        return (
            f"The replica serves another model: {served.root!r}, not {wanted!r}. "
            "If it belongs here, name every such model with --upstream-model."
        )
