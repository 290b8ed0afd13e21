"""Follows an answer closely enough to know whether a call at its end could be an example."""

import re

_FENCE = re.compile(r"`{3,}|~{3,}")
_BETWEEN_SENTENCES = re.compile(r"^ {0,3}$|(?<!\.\w)[.!?。！？]\s*$|[:：]$")
_LONGEST_LINE = 200
"""Only the end of a longer one is looked at."""


class Prose:
    def __init__(self, *, is_blank: bool = True) -> None:
        self._unread: list[str] = []
        self.add = self._unread.append
        """Most answers never come near a call, so their text is read only when that is asked."""
        self._is_blank = is_blank
        self._line = ""
        self._fence = ""
        """That of the code block which is open at the start of the line."""

    def _read(self) -> None:
        text = "".join(self._unread)
        self._unread.clear()
        self._is_blank = self._is_blank and not text.strip()
        for at, line in enumerate(text.split("\n")):
            if at:
                self._fence, self._line = self._fence_after_line(), ""
            self._line = (self._line + line)[-_LONGEST_LINE:]

    @property
    def is_blank(self) -> bool:
        self._read()
        return self._is_blank

    def is_quoting(self, lead: str) -> bool:
        """Whether what comes after this whitespace is inside a code block or a sentence."""
        self._read()
        if self._fence_after_line():
            return True
        return not (self._fence or "\n" in lead or _BETWEEN_SENTENCES.search(self._line))

    def _fence_after_line(self) -> str:
        if self._fence:
            line = self._line.strip()
            return (
                "" if line.endswith(self._fence) and len(_FENCE.findall(line)) == 1 else self._fence
            )
        fences = _FENCE.findall(self._line)
        return fences[-1] if len(fences) % 2 else ""
