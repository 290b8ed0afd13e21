"""A tokenizer's tokens: which mark structure, which bytes each stands for, and ids as text."""

import codecs
import hashlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from tokenway.tokens.patterns import any_of

# Some vocabularies add ordinary text as tokens: runs of spaces, words, Gemma's HTML tags.
_ORDINARY = re.compile(
    r"[\w\s▁]+|.|</?(?:table|caption|t(?:head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[abius]"
    r"|su[bp]|code|html|body|img|span|ul|li|div|iframe|footer)>"
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_SYMBOLS = [chr(code) for code in range(0xD800, 0xE000)]

T = TypeVar("T")
# Building takes several times the memory of the result, so one thing is built at a time.
_lock = threading.RLock()


class Vocabulary:
    """Parsers see each control token as one *symbol*, a lone surrogate.

    Decoded text never holds one, so a marker spelled in ordinary tokens cannot pass for the token.
    """

    def __init__(self, tokenizer: Any, source: bytes | None = None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self._source = source
        self.size: int = tokenizer.get_vocab_size()
        self.added: dict[int, Any] = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in self.added.items() if token.special)
        self.controls: dict[str, int] = {
            token.content: id
            for id, token in sorted(self.added.items())
            if token.special or not _ORDINARY.fullmatch(token.content)
        }
        self.control_ids = frozenset(self.controls.values())
        self.control_pattern = re.compile(f"({any_of(self.controls)})")

        # Numbered placeholders come last: there can be more of them than there are symbols.
        ranked = sorted(self.controls, key=lambda text: any(map(str.isdigit, text)))
        self._symbols = dict(zip(ranked, _SYMBOLS, strict=False))
        self._spellings = {ord(symbol): text for text, symbol in self._symbols.items()}
        self._without_specials = {
            code: "" if self.controls[text] in self.special_ids else text
            for code, text in self._spellings.items()
        }
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.hides_first_space = not self._byte_level and self._decode_pieces(["▁a"]) == "a"
        self.whole_texts: dict[int, str] = {}
        """The symbol or text of each token seen so far that is whole UTF-8 by itself."""
        self.derived: dict[object, object] = {}
        """What `shared` has built from it."""

    def __contains__(self, control: str) -> bool:
        return control in self.controls

    def take_source(self) -> bytes:
        """Its tokenizer.json, which is slow to write again, but too large to keep for long."""
        source, self._source = self._source, None
        return source or str(self.tokenizer.to_str()).encode()

    def _decode_pieces(self, pieces: list[str]) -> str:
        decoder = self.tokenizer.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)

    def bytes_of(self, token_id: int) -> bytes:
        if added := self.added.get(token_id):
            return str(added.content).encode()
        piece: str | None = self.tokenizer.id_to_token(token_id)
        if piece is None:  # Models have more output rows than their tokenizers have tokens.
            return b""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_LEVEL.__getitem__, piece))
            except KeyError:
                return piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders treat the first piece differently, so another one goes first.
        return self._decode_pieces(["a", piece])[1:].encode()

    def decoded_size(self, token_ids: Iterable[int]) -> int:
        return sum(
            len(self.bytes_of(id)) * count for id, count in Counter(id for id in token_ids).items()
        )

    def decode(self, token_ids: Iterable[int]) -> str:
        data = bytearray()
        for id in token_ids:  # Joining would first make an object of each, and then hold the GIL.
            data += self.bytes_of(id)
        return data.decode(errors="replace")

    def decode_text(self, token_ids: Iterable[int]) -> str:
        """For ids that start a text, where SentencePiece has put a space that is not part of it."""
        text = self.decode(token_ids)
        return text.removeprefix(" ") if self.hides_first_space else text

    def stand_ins(self, markers: Iterable[str]) -> list[str]:
        """What a grammar's text has to leave out, so that it cannot hold one of the markers.

        For a marker with a control string, that is the first such string alone. Otherwise its token
        could go on the text and begin the marker at once, and grammar libraries follow only one.
        """
        found = ((self.control_pattern.search(marker), marker) for marker in markers)
        return sorted({control[0] if control else marker for control, marker in found})

    def to_symbols(self, text: str) -> str:
        return self.control_pattern.sub(lambda found: self._symbols.get(found[0], found[0]), text)

    def from_symbols(self, text: str, *, keep_special: bool = True) -> str:
        if text.isascii():
            return text
        return text.translate(self._spellings if keep_special else self._without_specials)


def vocabulary_of(source: bytes) -> Vocabulary:
    """Of a tokenizer.json. Models that have the same one share it, which can save 200 MB."""
    digest = hashlib.sha256(source).digest()
    with _lock:
        if (vocabulary := _vocabularies.get(digest)) is None:
            vocabulary = _vocabularies[digest] = Vocabulary(Tokenizer.from_buffer(source), source)
        return vocabulary


def shared(build: Callable[..., T], vocabulary: Vocabulary, *arguments: Hashable) -> T:
    """`build(vocabulary, *arguments)`, made once for as long as the vocabulary is in use."""
    key: Any = (build, *arguments)
    if key not in vocabulary.derived:
        with _lock:
            if key not in vocabulary.derived:
                vocabulary.derived[key] = build(vocabulary, *arguments)
    return cast(T, vocabulary.derived[key])


class Decoder:
    """Ids to text, one at a time and in constant time. Control tokens come out as symbols."""

    def __init__(self, vocabulary: Vocabulary, *, at_start: bool = False) -> None:
        self._vocabulary = vocabulary
        self._whole_texts = vocabulary.whole_texts
        self._pending = b""
        """The bytes of a character that is not yet whole."""
        self._drop_space = at_start and vocabulary.hides_first_space

    @property
    def mid_character(self) -> bool:
        return bool(self._pending)

    @property
    def gives_whole_texts(self) -> bool:
        """Whether a token that is in the vocabulary's `whole_texts` would come out as that."""
        return not (self._pending or self._drop_space)

    def step(self, token_id: int) -> str:
        text = self._whole_texts.get(token_id)
        if text is None or self._pending:
            text = self._step_bytes(token_id)
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def _step_bytes(self, token_id: int) -> str:
        vocabulary = self._vocabulary
        data = vocabulary.bytes_of(token_id)
        if token_id in vocabulary.control_ids:
            symbol = self._whole_texts[token_id] = vocabulary.to_symbols(data.decode())
            return self.flush() + symbol
        unread = self._pending + data
        text, length = codecs.utf_8_decode(unread, "replace")
        was_pending, self._pending = self._pending, unread[length:]
        if data and not (was_pending or self._pending):
            self._whole_texts[token_id] = text
        return text

    def flush(self) -> str:
        """U+FFFD for an unfinished character, else nothing."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


_vocabularies: WeakValueDictionary[bytes, Vocabulary] = WeakValueDictionary()
