"""Encodes text in which nothing is a control token, with `fastokens` or `tokenizers`."""

import logging
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from threading import Event, Lock, Thread
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenway.core import memory
from tokenway.tokens.vocabulary import Vocabulary

WINDOW = 1 << 17
_MARGIN = 1 << 10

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

logger = logging.getLogger(__name__)

_one_at_a_time = Lock()
"""Loading takes several times the memory of the result."""
_ONLY_PLAIN_TEXT: dict[str, Any] = {
    "added_tokens": [],
    **dict.fromkeys(("truncation", "padding", "post_processor", "decoder")),
}


class Located(NamedTuple):
    """Tokens, each with the characters that it came from."""

    ids: NDArray[np.uint32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def part(self, start: int, end: int | None = None) -> "Located":
        return Located(self.ids[start:end], self.starts[start:end], self.ends[start:end])

    def shifted(self, by: int) -> "Located":
        return Located(self.ids, self.starts + by, self.ends + by)

    def first_from(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position))


class PlainEncoder:
    """Uses `fastokens` where it loads and agrees with `tokenizers`, and `tokenizers` until then."""

    def __init__(self, vocabulary: Vocabulary, allow_fastokens: bool) -> None:
        tokenizer, source = vocabulary.tokenizer, vocabulary.take_source()
        self._first = self._later = _without_added_tokens(tokenizer)
        self._fast: Any = None
        self._loading: Thread | None = None
        self.start_matters = "Metaspace" in repr(tokenizer.pre_tokenizer)
        if self.start_matters:
            # This scheme puts a space before the start of a prompt, not before each piece of it.
            scheme = '"prepend_scheme":"%s"'
            later = self._first.to_str().replace(scheme % "first", scheme % "never")
            self._later = Tokenizer.from_str(later)
        elif allow_fastokens:
            probe = dict(zip(PROBE, self.encode(PROBE), strict=True))
            self._loading = _load_fastokens(source, probe, self._use_fastokens)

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
        return _by_byte_lengths(text, ids, self._lengths[ids])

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


def _without_added_tokens(tokenizer: Any) -> Any:
    plain = Tokenizer(tokenizer.model)
    plain.normalizer = tokenizer.normalizer
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    return plain


def windows(text: str, first: Any, later: Any) -> Iterator[Located]:
    """Encodes a window at a time, since `tokenizers` takes about 500 bytes for each token.

    Windows overlap, and two are joined where both have the same token, far from either's edge.
    `first` is the tokenizer for the start of the text, and `later` the one for the rest.
    """
    current, end = _encode(first, text, 0), WINDOW
    while end < len(text):
        # Starting at a token keeps the phase of a run, such as digits that go in threes.
        place = current.first_from(end - 3 * _MARGIN)
        start = int(current.starts[place]) if place < len(current.ids) else end
        following = _encode(later, text, start)
        seam = start
        for own in range(current.first_from(start + _MARGIN), current.first_from(end - _MARGIN)):
            position = int(current.starts[own])
            ours, theirs = current.first_from(position), following.first_from(position)
            if current.ids[ours] in following.ids[theirs : theirs + 1] and (
                following.starts[theirs] == position
            ):
                seam = position
                break
        yield current.part(0, current.first_from(seam))
        current, end = following.part(following.first_from(seam)), start + WINDOW
    yield current


def _encode(tokenizer: Any, text: str, start: int) -> Located:
    (encoding,) = tokenizer.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
    return Located(np.array(encoding.ids, np.uint32), offsets[:, 0], offsets[:, 1])


def _by_byte_lengths(text: str, ids: NDArray[np.uint32], lengths: NDArray[Any]) -> Located | None:
    """None unless the tokens hold exactly the text's bytes."""
    data, ends = np.frombuffer(text.encode(), np.uint8), np.cumsum(lengths, dtype=np.int64)
    if not len(ends) or ends[-1] != len(data):
        return None
    characters = np.cumsum(data & 0xC0 != 0x80)  # Up to and including each byte's own.
    return Located(ids, characters[ends - lengths] - 1, characters[ends - 1])


def joined(parts: Iterable[Located]) -> "array[int]":
    ids = array("I")
    for part in parts:
        ids.frombytes(part.ids.tobytes())
    return ids


def _load_fastokens(
    source: bytes, probe: Mapping[str, "array[int]"], use: Callable[[Any], None]
) -> Thread:
    """Loads on a thread, since it takes seconds, mostly without the GIL.

    `use` gets the tokenizer, without its added tokens, if it gives the ids in `probe`.
    Returns when the part that holds the GIL has begun, so that it cannot stall a first request.
    """
    has_begun = Event()

    def load() -> None:
        try:
            with _one_at_a_time:
                if (tokenizer := _parse(source, has_begun)) and _agrees(tokenizer, probe):
                    use(tokenizer)
                memory.give_back()
        finally:
            has_begun.set()

    # Not a daemon: a thread that returns from Rust into a finished interpreter aborts the process.
    thread = Thread(target=load, name="fastokens", daemon=False)
    thread.start()
    has_begun.wait()
    return thread


def _parse(source: bytes, has_begun: Event) -> Any:
    # Its pool has a thread for each core, and each keeps 34 MB for every tokenizer.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    try:
        import fastokens

        # `tokenizers` writes the model last, and that part is too large to parse once more.
        head, key, model = source.partition(b',"model":{')
        head = orjson.dumps(orjson.loads(head + b"}") | _ONLY_PLAIN_TEXT)
        plain = (head[:-1] + key + model).decode()
        has_begun.set()
        return fastokens.Tokenizer.from_json_str(plain)
    except (ImportError, ValueError) as error:
        logger.debug("fastokens is not used: %s", error)
        return None


def _agrees(tokenizer: Any, probe: Mapping[str, "array[int]"]) -> bool:
    for text, ids in probe.items():
        # It raises on a byte that the vocabulary lacks, and `tokenizers` then takes such a text.
        with suppress(ValueError):
            tokenizer.encode_batch_flat([text])  # It builds tables at first, here without the GIL.
            if tokenizer.encode(text).ids != ids.tolist():
                logger.warning("fastokens disagrees with tokenizers on this model, and is not used")
                return False
    return True
