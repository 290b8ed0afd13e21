"""Long texts are searched in slices and encoded in windows, with the same result as in one go."""

import random

import numpy as np
import pytest

from tests.support import models
from tests.support.strategies import AWKWARD, WORDS
from tokenway.tokens import guard, marks, patterns, plain
from tokenway.tokens.encoder import Encoder
from tokenway.tokens.marks import GUARD

FAMILIES = [
    "qwen",
    *(
        pytest.param(name, marks=pytest.mark.golden)
        for name in ("deepseek-v3.2", "mistral-7b-instruct-v0.3", "llama-3.1")
    ),
]


def mixture(pieces, count):
    return "".join(random.Random(3).choices(pieces, k=count))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "text",
    [
        mixture(AWKWARD + WORDS, 25_000),
        "1234567" * 6000,
        "a" * 40_001,
        " " * 40_001,
        "鱻🦉" * 15_000,
    ],
    ids=["mixed", "digits", "one word", "spaces", "bytes"],
)
def test_windows_give_the_ids_of_the_whole(monkeypatch, family, text):
    monkeypatch.setattr(plain, "WINDOW", 9001)
    encoder = Encoder(models.files(family).vocabulary, 1, allow_fastokens=False)
    assert encoder.encode(text).tolist() == models.encode(family, text)


@pytest.mark.parametrize("size", [7, 50])
def test_slices_find_every_control_string_once(monkeypatch, size):
    files, model = models.files("v32"), models.model("v32")
    text = mixture([*list(files.vocabulary.controls)[-8:], "<", "a", " ", "｜"], 600)
    expected = files.guard.inside(text), files.guard.count(text)
    assert expected[0].count(GUARD) == expected[1].total() > 300
    for module in (guard, marks, patterns):
        monkeypatch.setattr(module, "SLICE", size)
    assert marks.unguard(expected[0]) == text
    assert (files.guard.inside(text), files.guard.count(text)) == expected
    assert model.encoder.encode(text).tolist() == models.encode("v32", text)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_located_alike_with_either_library(monkeypatch, family):
    monkeypatch.setattr(plain, "WINDOW", 9001)
    text = mixture([piece for piece in AWKWARD + WORDS if piece != "e\u0301"], 25_000) + "e\u0301"
    vocabulary = models.files(family).vocabulary
    expected = vocabulary.tokenizer.encode(text, add_special_tokens=False)
    fast, slow = (
        [np.concatenate(column).tolist() for column in zip(*encoder.locate(text), strict=True)]
        for encoder in (models.model(family).encoder, Encoder(vocabulary, 1, allow_fastokens=False))
    )
    assert fast == slow
    assert fast[0] == expected.ids
