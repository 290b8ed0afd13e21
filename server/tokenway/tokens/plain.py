"""Encodes text in which nothing is a control token."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenway.tokens.fastokens_loading import load_fastokens
from tokenway.tokens.vocabulary import Vocabulary
from tokenway.tokens.windows import WINDOW, Located, by_byte_lengths, joined, windows

_WORTH_THREADS = 2048
"""Characters; a batch goes to a thread pool, which costs more than a short text does."""
_MOST_FOR_FASTOKENS = 4 << 20
_WORD_START = re.compile(r"(?<=\S) (?=\S)|(?<=\n)(?=\S)")
_CONTEXT = 512
PROBE = (
    "It's 1234567.89  degrees,\tWE'LL see\r\n\n\n  def f(x):\n\treturn {'a': [1]}  \n",
    " größe Café Cafe\u0301 ﬁn\u00a0こんにちは 안녕 مرحبا नमस्ते 𠮷野家 🦙 👩‍👩‍👧 \x00\x7f\u200b",
    "\n",
    "  ",
)


def _without_added_tokens(tokenizer: Any) -> Any:
    plain = Tokenizer(tokenizer.model)
    plain.normalizer = tokenizer.normalizer
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    return plain


class PlainEncoder:
    """Uses `fastokens` where it loads and agrees with `tokenizers`, and `tokenizers` until then."""

    def __init__(self, vocabulary: Vocabulary, allow_fastokens: bool) -> None:
        tokenizer, source = vocabulary.tokenizer, vocabulary.take_source()
        self._first = self._later = _without_added_tokens(tokenizer)
        self._fast: Any = None
        self._loading: Thread | None = None
        if "Metaspace" in repr(tokenizer.pre_tokenizer):
            # This scheme puts a space before the start of a prompt, not before each piece of it.
            scheme = '"prepend_scheme":"%s"'
            later = self._first.to_str().replace(scheme % "first", scheme % "never")
            self._later = Tokenizer.from_str(later)
        elif allow_fastokens:
            probe = dict(zip(PROBE, self.encode(PROBE), strict=True))
            self._loading = load_fastokens(source, probe, self._use_fastokens)

    def _use_fastokens(self, tokenizer: Any) -> None:
        self._fast = tokenizer

    def wait_until_loaded(self) -> None:
        if self._loading:
            self._loading.join()

    @property
    def library(self) -> str:
        if self._loading and self._loading.is_alive():
            return "tokenizers, while fastokens loads"
        return "fastokens" if self._fast else "tokenizers"

    @property
    def start_matters(self) -> bool:
        return self._first is not self._later

    def encode(self, texts: Sequence[str], *, at_start: bool = False) -> list["array[int]"]:
        """In batches, and a very long text in windows, so that the memory for it is bounded."""
        most = _MOST_FOR_FASTOKENS if self._fast else WINDOW
        if sum(map(len, texts)) <= most:
            return self._encode_batch(texts, at_start)
        if len(texts) == 1:
            return [self._encode_long(texts[0], at_start)]
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return [ids for half in halves for ids in self.encode(half, at_start=at_start)]

    def _encode_batch(self, texts: Sequence[str], at_start: bool) -> list["array[int]"]:
        size = sum(map(len, texts))
        if self._fast:
            # It raises on a byte that the vocabulary lacks, which `tokenizers` skips.
            with suppress(ValueError):
                if size < _WORTH_THREADS:
                    return [array("I", self._fast.encode(text).ids) for text in texts]
                data, bounds = self._fast.encode_batch_flat(list(texts))
                ids = array("I", data)
                return [ids[start:end] for start, end in pairwise(array("Q", bounds))]
        if size > WINDOW:
            return [joined(self._windows(text, at_start)) for text in texts]
        tokenizer = self._first if at_start else self._later
        # Unlike `encode`, this releases the GIL.
        encodings = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [array("I", encoding.ids) for encoding in encodings]

    def _encode_long(self, text: str, at_start: bool) -> "array[int]":
        return joined(self.locate(text, at_start=at_start))

    def locate(self, text: str, *, at_start: bool) -> Iterator[Located]:
        """The tokens and their places, a part of the text at a time."""
        start = 0
        while start < len(text):
            end = self._seam(text, start + WINDOW) if self._fast else len(text)
            part = text[start:end]
            located = self._by_byte_lengths(part)
            for found in [located] if located else self._windows(part, at_start and not start):
                yield found.shifted(start)
            start = end

    def _windows(self, text: str, at_start: bool) -> Iterator[Located]:
        return windows(text, self._first if at_start else self._later, self._later)

    def _seam(self, text: str, near: int) -> int:
        """The start of a word at which a cut changes no token, or else the end of the text."""
        for found in islice(_WORD_START.finditer(text, near, near + WINDOW), 8):
            cut = found.start()
            before, after = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
            left, right, whole = self._encode_batch([before, after, before + after], False)
            if left + right == whole:
                return cut
        return len(text)

    def _by_byte_lengths(self, text: str) -> Located | None:
        """fastokens is many times faster, but gives no places. Its tokens' lengths usually do."""
        is_byte_level = self._fast and "ByteLevel" in repr(self._later.pre_tokenizer)
        if not (is_byte_level and len(text) <= 2 * WINDOW and self._is_unchanged(text)):
            return None
        ids = np.frombuffer(self._encode_batch([text], False)[0], np.uint32)
        return by_byte_lengths(text, ids, self._lengths[ids])

    def _is_unchanged(self, text: str) -> bool:
        normalizer = self._later.normalizer
        return normalizer is None or normalizer.normalize_str(text) == text

    @cached_property
    def _lengths(self) -> NDArray[np.uint16]:
        """In a byte-level vocabulary, a token is spelled with one character for each byte."""
        pieces = self._later.get_vocab()
        lengths = np.zeros(max(pieces.values()) + 1, np.uint16)
        lengths[list(pieces.values())] = list(map(len, pieces))
        return lengths
