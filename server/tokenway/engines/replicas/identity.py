"""Which model the replicas are to serve. Relatives share a vocabulary, so only names can tell."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from tokenway.config.settings import PipelineSettings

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


_HUB_NAME = re.compile(
    r"(?!(?:model|output|checkpoint|ckpt|run|save|weight|data)s?/)\w[\w.-]*/[\w.-]+"
)
"""A relative path looks the same, so the usual names of folders are excepted."""
_HUB_CACHE = re.compile(r".*models--([^/]+?)--([^/]+)/snapshots/.*")
_SIZE = re.compile(r"(?<![a-z\d])[ae]?(?:\d+x)?\d+[bm](?![a-z\d])")
_GGUF_TYPE = r"i?q\d(?:_(?:[01klms]|xx?s|xl|nl)(?![a-z\d]))+"
_WORD = re.compile(rf"{_GGUF_TYPE}|[^\W_]+")
_STORAGE = re.compile(
    rf"{_GGUF_TYPE}|(?:nv|mx|b|n)?f(?:p|loat)?(?:4|6|8|16|32)|u?int[2-8]|[2-8]bits?"
    r"|w\d+a(?:fp)?\d+|g\d+|\d+g|awq|gptq|gguf|bnb|unsloth|marlin|autoround|quark|qat|ptq"
    r"|quant(?:i[sz]ed)?|dynamic|static|block|kv|hf|safetensors|model|weights|tokenizer|local|copy"
)
"""Words at the end of a name that say how a model is stored, and not which it is."""


@dataclass(frozen=True)
class ModelName:
    last_part: str
    """The same for a hub model and for a copy of it in a folder of that name."""
    words: tuple[str, ...]
    """Without those on how it is stored."""
    owner: tuple[str, ...]
    """The words of the hub's organisation, or of the folder above."""
    is_on_hub: bool
    has_size: bool

    def is_same_as(self, other: Self) -> bool:
        """Apart from quantisation, and from an owner in front, as in `Meta-Llama-3.1-8B`."""
        shorter, longer = sorted((self.words, other.words), key=len)
        extra = len(longer) - len(shorter)
        return longer[extra:] == shorter and {*longer[:extra]} <= {*self.owner, *other.owner}

    def abbreviates(self, other: Self) -> bool:
        """Whether it is a folder whose name only leaves words out."""
        remaining = iter(other.words)
        return not self.is_on_hub and all(word in remaining for word in self.words)

    def contradicts(self, other: Self) -> bool:
        """Names such as `/mnt/models` and `checkpoint-500` could be those of any model."""
        if self.is_same_as(other) or self._is_nickname_of(other) or other._is_nickname_of(self):
            return False
        are_specific = all(name.is_on_hub or name.has_size for name in (self, other))
        return are_specific or self.words[:1] == other.words[:1]

    def _is_nickname_of(self, other: Self) -> bool:
        """Such as `qwen3` or `llama-70b`. But `Qwen3-8B` is a model, and not `Qwen3-8B-Base`."""
        is_family = self.last_part.isalnum() and not self.has_size
        lacks_version = self.has_size and len(self.words) == 3 and self.words != other.words[:3]
        return (is_family or lacks_version) and self.abbreviates(other)


@lru_cache(maxsize=1024)
def read_name(root: str, served_as: str = "") -> ModelName:
    """Where a folder's own name gives no size, the folder above or a served hub name may tell."""
    name = _HUB_CACHE.sub(r"\1/\2", root)
    is_on_hub = bool(_HUB_NAME.fullmatch(name)) and not Path(name).is_dir()
    *_, above, last = ["", *name.casefold().rstrip("/").split("/")]
    hints = [last] if is_on_hub else [last, above]
    if not is_on_hub and _HUB_NAME.fullmatch(served_as):
        hints.append(served_as.casefold().partition("/")[2])
    sized = [hint for hint in hints if _SIZE.search(hint) and not _SIZE.fullmatch(hint)]
    words = _WORD.findall(sized[0] if sized else last)
    while len(words) > 1 and _STORAGE.fullmatch(words[-1]):
        words.pop()
    return ModelName(last, _runs(" ".join(words)), _runs(above), is_on_hub, bool(sized))


def _runs(text: str) -> tuple[str, ...]:
    """Of letters or of digits, since folders spell `Llama-3.1` in many ways, such as `llama3_1`."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", text))
