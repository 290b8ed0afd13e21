"""Token ids to text, one token at a time and in constant time."""

import codecs

from tokenway.tokens.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Decoder:
    """Control tokens come out as the vocabulary's symbols."""

    def __init__(self, vocabulary: Vocabulary, *, at_start: bool = False) -> None:
        self._vocabulary = vocabulary
        self._whole_texts = vocabulary.whole_texts
        self._utf8 = _Utf8Decoder(errors="replace")
        self._drop_space = at_start and vocabulary.hides_first_space
        self.mid_character = False

    @property
    def gives_whole_texts(self) -> bool:
        """Whether a token that is in the vocabulary's `whole_texts` would come out as that."""
        return not (self.mid_character or self._drop_space)

    def step(self, token_id: int) -> str:
        text = self._whole_texts.get(token_id)
        if text is None or self.mid_character:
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
        was_mid_character = self.mid_character
        text = self._utf8.decode(data)
        self.mid_character = bool(self._utf8.getstate()[0])
        if data and not was_mid_character and not self.mid_character:
            self._whole_texts[token_id] = text
        return text

    def flush(self) -> str:
        """U+FFFD for an unfinished character, else nothing."""
        self.mid_character = False
        return self._utf8.decode(b"", final=True)
