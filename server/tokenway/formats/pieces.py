"""Compares the texts that a template writes without cutting a tag or a word in two."""

import re
from collections.abc import Sequence
from itertools import takewhile

from tokenway.tokens.vocabulary import Vocabulary

THOUGHT_TAG = re.compile(r"[<\[◁][\w|｜/:▁-]{0,24}(?i:think|thought|reason)[\w|｜/:▁-]{0,24}[>\]▷]")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷")
_PIECE = re.compile(rf"{_TAG.pattern}|\{{\w+\}}|\w+|.", re.DOTALL)


class Pieces:
    """A piece is a control string, a tag, a placeholder, a word or one other character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def split(self, text: str) -> list[str]:
        parts = self._vocabulary.control_pattern.split(text)
        return [
            piece
            for place, part in enumerate(parts)
            for piece in ([part] if place % 2 else _PIECE.findall(part))
        ]

    def is_tag(self, piece: str) -> bool:
        return piece in self._vocabulary or bool(_TAG.fullmatch(piece))

    def common_start(self, first: str, second: str) -> str:
        return "".join(_common(self.split(first), self.split(second)))

    def prompted_part(self, text: str, prompt: str) -> str:
        """The start of a text that a prompt has too. Many templates indent the two differently."""
        if text.startswith(prompt):
            return prompt
        wanted, length, end = [p for p in self.split(prompt) if not p.isspace()], 0, 0
        for piece in self.split(text):
            length += len(piece)
            if not piece.isspace():
                if not wanted or piece != wanted.pop(0):
                    break
                end = length
        return max(text[:end], self.common_start(text, prompt), key=len)

    def common_end(self, first: str, second: str) -> str:
        return "".join(_common(self.split(first)[::-1], self.split(second)[::-1])[::-1])

    def from_last_tag(self, text: str) -> str:
        """Empty if there is no tag."""
        pieces = self.split(text)
        places = [place for place, piece in enumerate(pieces) if self.is_tag(piece)]
        return "".join(pieces[places[-1] :]) if places else ""

    def cuts(self, text: str) -> dict[int, bool]:
        """Each position between two pieces, and whether it lies outside of all markup."""
        pieces, found, position = self.split(text), {0: True}, 0
        for left, right in zip(pieces, [*pieces[1:], ""], strict=False):
            position += len(left)
            is_after = self.is_tag(left) or left[-1] in ">])},; \n"
            is_before = self.is_tag(right) or right[:1] in "<[,; \n"
            found[position] = not right or (is_after and is_before)
        return found


def _common(first: Sequence[str], second: Sequence[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]
