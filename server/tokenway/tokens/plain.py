"""Encodes text in which nothing is a control token."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer

from tokenway.tokens.windows import WINDOW, Located, joined, windows

logger = logging.getLogger(__name__)

_WORTH_THREADS = 2048
"""Characters; a batch goes to a thread pool, which costs more than a short text does."""
_MOST_FOR_FASTOKENS = 4 << 20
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
    """Uses `fastokens` where it loads and agrees with `tokenizers`."""

    def __init__(self, tokenizer: Any, *, allow_fastokens: bool = True) -> None:
        self._first = self._later = _without_added_tokens(tokenizer)
        self._fast: Any = None
        if "Metaspace" in repr(tokenizer.pre_tokenizer):
            # This scheme puts a space before the start of a prompt, not before each piece of it.
            scheme = '"prepend_scheme":"%s"'
            source = self._first.to_str().replace(scheme % "first", scheme % "never")
            self._later = Tokenizer.from_str(source)
        elif allow_fastokens:
            self._try_fastokens()

    @property
    def library(self) -> str:
        return "fastokens" if self._fast else "tokenizers"

    @property
    def start_matters(self) -> bool:
        return self._first is not self._later

    def _try_fastokens(self) -> None:
        expected = self.encode(PROBE)
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(self._later.to_str())
        except (ImportError, ValueError) as error:
            logger.debug("fastokens is not used: %s", error)
        if self.encode(PROBE) != expected:
            logger.warning("fastokens disagrees with tokenizers on this model, and is not used")
            self._fast = None

    def encode(self, texts: Sequence[str], *, at_start: bool = False) -> list["array[int]"]:
        """In batches, and a very long text in windows, so that the memory for it is bounded."""
        most = _MOST_FOR_FASTOKENS if self._fast else WINDOW
        if sum(map(len, texts)) <= most:
            return self._encode_batch(texts, at_start)
        if len(texts) == 1:
            return [self._encode_in_windows(texts[0], at_start)]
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
            return [self._encode_in_windows(text, at_start) for text in texts]
        tokenizer = self._first if at_start else self._later
        # Unlike `encode`, this releases the GIL.
        encodings = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [array("I", encoding.ids) for encoding in encodings]

    def _encode_in_windows(self, text: str, at_start: bool) -> "array[int]":
        return joined(self.locate(text, at_start=at_start))

    def locate(self, text: str, *, at_start: bool) -> Iterator[Located]:
        return windows(text, self._first if at_start else self._later, self._later)
