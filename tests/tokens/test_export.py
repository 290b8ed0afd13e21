"""The shortcuts of the start-up give the tokenizer and the facts that transformers alone gives."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from threading import Event

import fastokens
import pytest

from tests.support import families, models
from tokenway.config.settings import FormatSettings
from tokenway.core.errors import SetupError
from tokenway.core.location import Location
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens import export
from tokenway.tokens.export_process import run_export
from tokenway.tokens.files import read_model_files
from tokenway.tokens.plain import PROBE
from tokenway.tokens.transformers_import import KNOWN_RELEASES
from tokenway.tokens.vocabulary import Vocabulary

IMITATED = [name for name in models.FAMILIES if name != "qwen"]
ON_THE_HUB = [getattr(models, n) for n in "SMOL SMOL3 SMOL_VLM BASE EMBEDDER RANKER".split()]
MAKERS = "deepseek-r1 deepseek-v3.2 deepseek-v4 gpt-oss llama-3.1 mistral-7b-instruct-v0.3 qwen3"


def assert_is_as_plain(files):
    facts, source = export.export(files.name, None, False, files.name, None)
    assert {name: getattr(files, name) for name in facts} == json.loads(json.dumps(facts))
    unused = {"truncation": None, "padding": None}
    is_same = json.loads(files.vocabulary.tokenizer.to_str()) == json.loads(source) | unused
    assert is_same  # pytest would take minutes to show the difference.


@pytest.mark.parametrize(
    "name",
    [
        "qwen",
        *(pytest.param(name, marks=pytest.mark.slow) for name in [*IMITATED, *ON_THE_HUB]),
        *(pytest.param(name, marks=pytest.mark.golden) for name in MAKERS.split()),
    ],
)
def test_a_model_is_read_as_transformers_reads_it(name):
    assert_is_as_plain(models.files(name))


def test_the_exporting_process_writes_each_merge_as_one_string():
    assert b'"merges":["' in run_export(Location(models.folder("qwen"), None, False, None, None))


@pytest.mark.external
@pytest.mark.parametrize("name", families.NAMES)
def test_a_reference_family_is_read_as_transformers_reads_it(name):
    assert_is_as_plain(read_model_files(str(families.folder(name))))


def edited(tmp_path, edit=lambda model: None, **config):
    folder = shutil.copytree(models.folder("qwen"), tmp_path / "model")
    for name, change in [
        ("tokenizer.json", lambda content: edit(content["model"])),
        ("tokenizer_config.json", lambda content: content.update(config)),
    ]:
        change(content := json.loads((folder / name).read_bytes()))
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def add_merge(left, right):
    def edit(model):
        for piece in (left, right, left + right):
            model["vocab"].setdefault(piece, len(model["vocab"]))
        model["merges"].append([left, right])

    return edit


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [add_merge("a b", "c"), add_merge("#version", "s")],
    ids=["a space", "like a header"],
)
def test_merges_that_one_string_cannot_hold_stay_as_they_are(tmp_path, edit):
    assert_is_as_plain(read_model_files(edited(tmp_path, edit)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "LlamaTokenizerFast", "GemmaTokenizer", "New"])
def test_what_a_tokenizer_class_changes_is_kept(tmp_path, kind):
    assert_is_as_plain(read_model_files(edited(tmp_path, tokenizer_class=kind, pad_token="<new>")))


def test_a_merge_that_the_vocabulary_lacks_stops_the_start(tmp_path):
    folder = edited(tmp_path, lambda model: model["merges"].append(["nowhere", "tobefound"]))
    with pytest.raises(SetupError, match=r"Cannot load the tokenizer.*out of vocabulary"):
        read_model_files(folder)


@pytest.mark.skipif(
    not version("transformers").startswith(KNOWN_RELEASES), reason="it is imported as usual"
)
def test_usual_tokenizer_classes_are_found_without_the_list_of_all_models():
    program = """
import sys
sys.modules["torch"] = None
from tokenway.tokens.transformers_import import defer_listing
defer_listing()
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name
names = ["Qwen2Tokenizer", "PreTrainedTokenizer", "PreTrainedTokenizerFast", "LlamaTokenizer"]
found = [tokenizer_class_from_name(name) for name in names]
assert "AutoConfig" not in dir(sys.modules["transformers"])
from transformers import AutoConfig
assert "AutoConfig" in dir(sys.modules["transformers"])
assert found == [getattr(sys.modules["transformers"], name) for name in names]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_prompts_get_the_same_ids_before_fastokens_has_loaded(monkeypatch):
    may_finish, real = Event(), fastokens.Tokenizer

    class Slow:
        @staticmethod
        def from_json_str(source):
            may_finish.wait(60)
            return real.from_json_str(source)

    files, text = models.files("qwen"), "".join(PROBE) * 100 + Path(__file__).read_text()
    monkeypatch.setattr(fastokens, "Tokenizer", Slow)
    files = replace(files, vocabulary=Vocabulary(files.vocabulary.tokenizer))  # Not yet loaded.
    # A cache of this size holds nothing.
    settings = FormatSettings(model=files.name, token_cache_bytes=2)
    model = ModelFormat(settings, files, waits=False)
    before, library = model.encode(text), model.encoder.plain.library
    may_finish.set()
    model.encoder.plain.wait_until_loaded()
    assert library == "tokenizers, while fastokens loads"
    assert model.encoder.plain.library == "fastokens"
    assert model.encode(text) == before
