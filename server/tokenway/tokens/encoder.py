"""Guarded prompt text to token ids."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenway.core.recent import Recent
from tokenway.tokens.marks import GUARD, unguard
from tokenway.tokens.patterns import SLICE, Splitter
from tokenway.tokens.plain import WINDOW, Located, PlainEncoder, joined, windows
from tokenway.tokens.vocabulary import Vocabulary, shared

if TYPE_CHECKING:
    Ids = array[int]
else:
    Ids = array

_WORTH_CONTINUING = 16384
"""Characters of a prompt. It is also how far back from its end a seam is sought."""
_UNSETTLED = 256
"""Characters at a prompt's end, where the next turn may be written otherwise."""
# `str.strip` would also take U+001C to U+001F, which `tokenizers` keeps.
_WHITESPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c < " ")


def to_ids(token_ids: Iterable[int] = ()) -> Ids:
    return array("I", token_ids)


class _Part(NamedTuple):
    """Of a prompt, up to an added token."""

    length: int
    text: str
    """It goes on for as long as that token could, so where it matches, the token is there too."""
    ids: Ids


class Encoder:
    """Splits text at added tokens and encodes the gaps, remembering the longer ones."""

    def __init__(
        self, vocabulary: Vocabulary, cache_bytes: int, *, allow_fastokens: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        self.plain = shared(PlainEncoder, vocabulary, allow_fastokens)
        added = vocabulary.added
        self._ids = {token.content: id for id, token in added.items()}
        self._strip_before = {token.content for token in added.values() if token.lstrip}
        self._strip_after = {token.content for token in added.values() if token.rstrip}
        # A token of one character has no inside, so the guard's mark follows it.
        self._split = Splitter(self._ids, single_suffix=f"(?!{GUARD})")
        self._cache: Recent[str | bytes, Any] = Recent(cache_bytes)
        """The ids of each gap, and the parts of each conversation's last prompt."""
        self._spells_controls = any(
            vocabulary.control_ids.intersection(ids)
            for ids in self.plain.encode(list(vocabulary.controls))
        )
        self.splits_exactly = self._probe()

    def _probe(self) -> bool:
        """Whether encoding by piece gives what the tokenizer gives for the whole."""
        kinds = {
            (token.special, token.normalized, token.lstrip, token.rstrip, token.single_word): token
            for token in self._vocabulary.added.values()
        }
        texts = [
            shape.replace("@", token.content)
            for token in kinds.values()
            for shape in ("@a b@", "a@b", "a @ b", "@@\n a \n@\n")
        ]
        return all(self._by_piece(text, at_start=True) == self._whole(text) for text in texts)

    def encode(self, text: str, *, at_start: bool = True) -> Ids:
        """Adds no BOS. `at_start` is false for text that follows other ids."""
        ids = self._by_piece(text, at_start)
        if self.splits_exactly or not at_start:
            return ids
        # The whole text's ids are the reference, unless typed text became a control token there.
        whole = self._whole(unguard(text))
        is_control = self._vocabulary.control_ids.__contains__
        remaining = filter(is_control, ids)
        return whole if all(id in remaining for id in filter(is_control, whole)) else ids

    def encode_turn(self, text: str, conversation: bytes) -> Ids:
        """As `encode`. What it shares with that conversation's last prompt is only compared."""
        if len(text) < _WORTH_CONTINUING or not self.splits_exactly:
            return self.encode(text)
        earlier: list[_Part] | None = self._cache.get(conversation)
        ids, start, parts = to_ids(), 0, []
        for part in earlier or ():
            if not text.startswith(part.text, start):
                break
            parts.append(part)
            start += part.length
        # Most prompts never come again. Only a conversation that does is worth the memory.
        if earlier is not None and len(text) <= SLICE * 2 and (end := self._last_seam(text, start)):
            new = self._by_piece(text[start:end], at_start=not start)
            parts.append(_Part(end - start, text[start : end + self._split.longest + 1], new))
            start = end
        size = sum(sys.getsizeof(part.text) + sys.getsizeof(part.ids) for part in parts)
        self._cache.put(conversation, parts, size + 300)
        if not parts:
            return self.encode(text)
        for part in parts:
            ids += part.ids
        ids += self._by_piece(text[start:], at_start=False)
        return ids

    def _last_seam(self, text: str, start: int) -> int | None:
        """A place after `start` where the text can be cut without changing a token."""
        end = len(text) - max(_UNSETTLED, self._split.longest + 1)
        seams = self._split.seams(text, max(start + 1, end - _WORTH_CONTINUING), end)
        return next((seam.start() for seam in seams if seam[0] not in self._strip_before), None)

    def locate(self, text: str) -> Iterator[Located]:
        """The tokens, with their places in the text without marks."""
        plain, position, at_start = unguard(text), 0, True
        for gaps, tokens in self._runs(text):
            for gap, token in zip_longest(gaps, tokens):
                for piece in self._apart(gap) if gap else ():
                    position = plain.index(piece, position)
                    for part in self.plain.locate(piece, at_start=at_start):
                        yield part.shifted(position)
                    position += len(piece)
                at_start = False
                if token:
                    start = plain.index(token, position)
                    position = start + len(token)
                    ids = np.array([self._ids[token]], np.uint32)
                    yield Located(ids, np.array([start]), np.array([position]))

    def _whole(self, text: str) -> Ids:
        return joined(windows(text, self._vocabulary.tokenizer, self._vocabulary.tokenizer))

    def _runs(self, text: str) -> Iterator[tuple[list[str], list[str]]]:
        """The added tokens and the gaps around them, a bounded number at a time."""
        previous = None
        for pieces in self._split.runs(text):
            gaps, tokens = pieces[::2], pieces[1::2]
            if self._strip_before or self._strip_after:
                for index, token in enumerate([previous, *tokens]):
                    if index and token in self._strip_before:
                        gaps[index - 1] = gaps[index - 1].rstrip(_WHITESPACE)
                    if token in self._strip_after:
                        gaps[index] = gaps[index].lstrip(_WHITESPACE)
                previous = tokens[-1] if tokens else None
            yield gaps, tokens

    def _apart(self, gap: str) -> list[str]:
        """Where ordinary merges can spell a control token, its halves are encoded apart."""
        return gap.split(GUARD) if self._spells_controls else [unguard(gap)]

    def _by_piece(self, text: str, at_start: bool) -> Ids:
        ids = to_ids()
        for gaps, tokens in self._runs(text):
            if at_start and self.plain.start_matters:
                first, *others = self._apart(gaps[0])
                ids += self.plain.encode([first], at_start=True)[0]
                gaps[0] = GUARD.join(others)
            at_start = False
            encoded = self._encode_gaps(gaps)
            for gap, token in zip_longest(gaps, tokens):
                if len(more := encoded[gap]) > WINDOW:  # One large copy would hold the GIL.
                    for start in range(0, len(more), WINDOW):
                        ids += more[start : start + WINDOW]
                else:
                    ids += more
                if token:
                    ids.append(self._ids[token])
        return ids

    def _encode_apart(self, gap: str) -> Ids:
        ids = to_ids()
        for piece in self.plain.encode(self._apart(gap)):
            ids += piece
        return ids

    def _encode_gaps(self, gaps: list[str]) -> dict[str, Ids]:
        distinct, cache = dict.fromkeys(gaps), self._cache
        known = {gap: ids for gap in distinct if (ids := cache.get(gap)) is not None}
        unseen = [gap for gap in distinct if gap not in known]
        if self._spells_controls:
            fresh = list(map(self._encode_apart, unseen))
        else:
            fresh = self.plain.encode([unguard(gap) for gap in unseen])
        for gap, ids in zip(unseen, fresh, strict=True):
            known[gap] = ids
            cache.put(gap, ids, sys.getsizeof(gap) + sys.getsizeof(ids) + 300)
        return known
