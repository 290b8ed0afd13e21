"""What a hub name or a folder says about which model it holds."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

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
