"""Tells from a call's values whether it would run with other arguments than the model meant."""

import re
from collections.abc import Set
from typing import Literal

Doubt = Literal["value_markup", "call_markup", "inner_quote", "unknown_escape"]
"""What was met in a value, and taken for a part of it."""

_KEY_IN_TEXT = re.compile(r"""(?<![\w.-])([\w.-]+)\\?["']?\s?[:=><]""")
_ESCAPE = re.compile(r"\\(.)")
_WINDOWS_PATH = re.compile(r'"(?:[A-Za-z]:|\.{1,2})\\')


def keys_in(text: str) -> set[str]:
    """The words that stand as a key does, in any format."""
    return set(_KEY_IN_TEXT.findall(text))


def _mixes_escapes(value: str) -> bool:
    r"""Beside a backslash that stands for itself, `\frac` or `C:\new` has one that does too."""
    letters = "bfnrt" if _WINDOWS_PATH.search(value) else "bf"
    return not set(letters).isdisjoint(_ESCAPE.findall(value))


class ReadValues:
    """Each argument's value as the JSON that was made of it."""

    def __init__(self) -> None:
        self.swallowed: set[str] = set()
        """The keys whose opening tags are inside a value, and not closed there."""
        self._values: list[tuple[str, list[str], set[Doubt]]] = []

    def start(self, key: str) -> None:
        self._values.append((key, [], set()))

    def add(self, text: str) -> None:
        if self._values:
            self._values[-1][1].append(text)

    def doubt(self, doubt: Doubt) -> None:
        if self._values:
            self._values[-1][2].add(doubt)

    @property
    def last(self) -> str:
        return "".join(self._values[-1][1])

    def differ_for_a_key(self) -> bool:
        """A client would use only one of the two."""
        values = {(key, "".join(pieces)) for key, pieces, _ in self._values}
        return len(values) > len({key for key, _ in values})

    def are_misread(self, missing: Set[str], *, is_repaired: bool) -> bool:
        """`missing` has the declared keys that the call lacks."""
        if self.swallowed - {key for key, _, _ in self._values}:
            return True
        for _, pieces, doubts in self._values:
            value, may_run_on = "".join(pieces) if doubts else "", "inner_quote" in doubts
            if (
                "value_markup" in doubts
                or ("call_markup" in doubts and (is_repaired or may_run_on))
                or (may_run_on and not missing.isdisjoint(keys_in(value)))
                or ("unknown_escape" in doubts and _mixes_escapes(value))
            ):
                return True
        return False
