import re
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from tests.support import models
from tests.support.strategies import texts
from tokenway.tokens.encoder import Encoder
from tokenway.tokens.guard import Guard
from tokenway.tokens.marks import GUARD
from tokenway.tokens.patterns import Splitter
from tokenway.tokens.vocabulary import Decoder, Vocabulary

MAKERS = ["qwen3", "deepseek-v3.2", "gpt-oss", "llama-3.1", "mistral-7b-instruct-v0.3"]
TOKENIZERS = [
    "v32",
    models.SMOL,
    *(pytest.param(name, marks=pytest.mark.golden) for name in MAKERS),
]


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=150)
@given(data=st.data())
def test_cold_warm_and_edited_prompts_all_equal_the_tokenizers_own(name, data):
    model = models.model(name)
    markers = list(model.vocabulary.controls)[:3]
    history = data.draw(st.lists(texts(*markers), min_size=1, max_size=4))
    # Long enough to be cached, and edited at the ends, where merges cross.
    text = markers[0].join(piece + "Some filler text. " * 16 + piece for piece in history)
    edit = data.draw(texts(*markers, max_size=3))
    for prompt in (
        text,
        text,
        text + edit,
        edit + text,
        text.replace(markers[0], edit + markers[0]),
    ):
        assert model.encoder.encode(prompt).tolist() == models.encode(name, prompt)


@pytest.mark.parametrize("name", TOKENIZERS[:-1])
def test_fastokens_is_in_use_where_it_can_load(name):
    assert models.model(name).encoder.plain.library == "fastokens"


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=100)
@given(data=st.data())
def test_any_ids_decode_piece_by_piece_as_they_do_whole(name, data):
    vocabulary = models.files(name).vocabulary
    ids = data.draw(st.lists(st.integers(0, 1100) | st.integers(0, vocabulary.size + 9)))
    decoder = Decoder(vocabulary)
    pieces = "".join(map(decoder.step, ids)) + decoder.flush()
    assert vocabulary.from_symbols(pieces) == vocabulary.decode(ids)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=texts())
def test_decoding_agrees_with_the_tokenizer(name, text):
    vocabulary, ids = models.files(name).vocabulary, models.encode(name, text)
    assert vocabulary.decode_text(ids) == vocabulary.tokenizer.decode(ids, False)


def test_bytes_that_the_vocabulary_lacks_are_treated_as_the_tokenizer_does():
    text = "a\x04b\U00040000"
    assert models.model(models.SMOL).encoder.encode(text).tolist() == models.encode(
        models.SMOL, text
    )


def test_history_is_not_tokenised_again(monkeypatch):
    encoder = Encoder(models.files("qwen").vocabulary, 1 << 20)
    history = "<|im_end|>".join(f"Turn {number}. " * 100 for number in range(5)) + "<|im_end|>"
    encoder.encode(history)
    seen, encode = [], encoder.plain.encode
    monkeypatch.setattr(encoder.plain, "encode", lambda gaps: seen.extend(gaps) or encode(gaps))
    encoder.encode(history + "New")
    assert seen == ["New"]


def test_caches_of_two_sizes_share_one_copy_of_the_tokenizer():
    vocabulary = models.files("qwen").vocabulary
    assert Encoder(vocabulary, 1 << 10).plain is Encoder(vocabulary, 1 << 20).plain


def test_a_vocabulary_lets_go_of_its_file_once_it_has_an_encoder():
    source = tiny().to_str().encode()
    holders = sys.getrefcount(source)
    encoder = Encoder(Vocabulary(Tokenizer.from_buffer(source), source), 1 << 10)
    encoder.plain.wait_until_loaded()
    assert sys.getrefcount(source) == holders


def test_the_cache_is_bounded_in_bytes():
    encoder = Encoder(models.files("qwen").vocabulary, 100_000)
    for number in range(100):
        encoder.encode(f"{number} " * 200)
    encoder.encode("too large to keep " * 5000)
    entries = encoder._cache._older | encoder._cache._newer
    held = sum(len(text) + 4 * len(ids) for text, (ids, _) in entries.items())
    assert 0 < held <= 100_000


def tiny(*added, normalizer=None, pre_tokenizer=None):
    vocabulary = {piece: id for id, piece in enumerate([*"▁ab <>xy\n", "▁a", "▁b"])}
    tokenizer = Tokenizer(BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens(list(added))
    return tokenizer


ODD_TOKENIZERS = {
    "metaspace first": tiny(
        AddedToken("<x>", special=True),
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first"),
    ),
    "strips": tiny(AddedToken("<x>", lstrip=True), AddedToken("<y>", rstrip=True)),
    "single word": tiny(AddedToken("<x>", single_word=True)),
    "normalised under prepend": tiny(
        AddedToken("<x>", normalized=True),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    ),
    "ordinary added text": tiny(AddedToken("<x>"), AddedToken("  "), AddedToken("ab")),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD_TOKENIZERS)
@given(pieces=st.lists(st.sampled_from(["a", "b", " ", "\n", "<x>", "<y>"])))
def test_odd_tokenizers_are_exact_and_still_guarded(kind, pieces):
    tokenizer, text = ODD_TOKENIZERS[kind], "".join(pieces)
    vocabulary = Vocabulary(tokenizer)
    encoder = Encoder(vocabulary, 1 << 16)
    assert encoder.encode(text).tolist() == tokenizer.encode(text).ids
    assert vocabulary.control_ids.isdisjoint(encoder.encode(Guard(vocabulary).text(text)))


def test_a_model_whose_pieces_spell_a_control_token_is_guarded():
    tokenizer = Tokenizer(Unigram([("<x>", 0.0), *((piece, -5.0) for piece in "<x>a")], 0, False))
    tokenizer.add_special_tokens(["<x>"])
    vocabulary = Vocabulary(tokenizer)
    ids = Encoder(vocabulary, 1 << 16).encode("<x>" + Guard(vocabulary).text("a<x>a"))
    assert ids.tolist() == [0, 4, 1, 2, 3, 4]


@given(strings=st.sets(st.text("ab<", min_size=1, max_size=3)), text=st.text("ab<c"))
def test_splitting_takes_the_leftmost_longest_string(strings, text):
    longest_first = "|".join(sorted(strings, key=len, reverse=True)) or "(?!)"
    assert Splitter(strings).split(text) == re.split(f"({longest_first})", text)


@pytest.mark.parametrize(
    "added",
    [
        ["<x>", "<x>y", "y<"],
        ["<x>", "x", "><"],
        [AddedToken("<x>", lstrip=True), AddedToken("<y>", rstrip=True), "<xy>"],
    ],
    ids=["overlapping", "single", "stripping"],
)
def test_a_further_turn_has_the_ids_of_its_whole_text(added, monkeypatch):
    monkeypatch.setattr("tokenway.tokens.encoder._WORTH_CONTINUING", 30)
    monkeypatch.setattr("tokenway.tokens.encoder._UNSETTLED", 0)
    vocabulary, random = Vocabulary(tiny(*added)), Random(1)
    warm, cold = Encoder(vocabulary, 1 << 20), Encoder(vocabulary, 0)
    pieces = [*"ab <>xy\n", "<x>", "<y>", "<xy>", f"<{GUARD}x>", f"x{GUARD}"]
    text, reused = "", 0
    for _ in range(600):
        text = text[: max(0, len(text) - random.choice([0, 0, 3, 12, 40]))]
        text += "".join(random.choices(pieces, k=random.randrange(16)))
        assert warm.encode_turn(text, b"key") == cold.encode(text)
        reused += bool(warm._cache.get(b"key"))
    assert reused > 300
