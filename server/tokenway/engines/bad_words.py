"""The token sequences that `bad_words` rules out, as vLLM finds them."""

from collections.abc import Iterable, Sequence

from tokenway.tokens.encoder import Encoder


def spellings(words: Iterable[str], encoder: Encoder) -> list[tuple[list[int], list[int]]]:
    """Each word's ids, without and with a space before it."""
    return [(encoder.encode(word).tolist(), encoder.encode(f" {word}").tolist()) for word in words]


def banned_sequences(words: Iterable[str], encoder: Encoder) -> list[Sequence[int]]:
    """The spelling with a space counts where the space joins the first token."""
    sequences: list[Sequence[int]] = []
    for bare, spaced in spellings(words, encoder):
        sequences += [bare] if bare else []
        if len(spaced) == len(bare) and spaced[:1] != bare[:1]:
            sequences.append(spaced)
    return sequences
