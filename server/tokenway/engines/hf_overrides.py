"""What vLLM's `--hf-overrides` changes in a model's config.json."""

import json
from collections.abc import Sequence
from typing import Any

from tokenway.config.vllm_flags import find_flag, is_flag
from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError

MATRYOSHKA_KEYS = frozenset({"is_matryoshka", "matryoshka_dimensions"})
"""They only say to which lengths an embedding may be cut, so they need nothing of an engine."""


def hf_overrides(words: Sequence[str]) -> Json:
    """From an engine's flags: one JSON object, or `--hf-overrides.KEY VALUE` for each key."""
    whole: Json = {}
    by_key: Json = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        written, has_value, value = word.partition("=")
        flag = find_flag(written) if is_flag(word) else None
        if not flag or flag.name != "hf-overrides":
            continue
        text, key = value if has_value else following, written.partition(".")[2]
        if key.endswith("+"):
            by_key[key[:-1]] = list(map(_value, text.split(",")))
        elif key:
            by_key[key] = _value(text)
        elif not isinstance(whole := _value(text), dict):
            raise SetupError("--hf-overrides takes a JSON object.")
    overrides = by_key or whole
    if not isinstance(overrides.get("matryoshka_dimensions") or [], list):
        raise SetupError("In --hf-overrides, `matryoshka_dimensions` is a list of numbers.")
    return overrides


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
