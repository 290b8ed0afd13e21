"""Every kind of model name that `vllm serve` takes leads to the model's files."""

import json
import shutil

import pytest

from tests.support import models
from tests.support.model_hosts import Hub, bucket, files_in
from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.engines.choose import create_engine
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.files import read_model_files

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    hub.repositories["org/model"] = files_in(models.folder("qwen"))
    with hub.serving(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield hub


def assert_is_the_model(files):
    expected = models.files("qwen")
    for fact in ("config", "generation_config", "templates", "special_tokens"):
        assert getattr(files, fact) == getattr(expected, fact)
    assert files.special_id("eos_token") == expected.special_id("eos_token")


def assert_transformers_refuses(files, advice):
    settings = PipelineSettings(model=files.name, engine="transformers")
    with pytest.raises(SetupError, match=advice):
        create_engine(settings, ModelFormat(settings, files))


def speculator(verifier):
    config = {"speculators_config": {"verifier": {"name_or_path": verifier}}}
    return {"config.json": json.dumps(config).encode()}


def test_a_speculator_leads_to_its_verifier_but_never_to_a_folder(hub):
    hub.repositories["org/draft"] = speculator("org/model")
    assert_is_the_model(files := read_model_files("org/draft"))
    assert_transformers_refuses(files, "Name its verifier, org/model")
    hub.repositories["org/nosy"] = speculator(models.folder("qwen"))
    with pytest.raises(SetupError, match="verifier is not a hub model"):
        read_model_files("org/nosy")


def test_a_gguf_name_has_the_files_of_its_repository_or_of_the_tokenizer(hub):
    assert_is_the_model(files := read_model_files("org/model:UD-Q4_K_XL"))
    assert_transformers_refuses(files, "no model in GGUF")
    hub.repositories["org/model-GGUF"] = {"model-Q4_K_M.gguf": b"GGUF"}
    assert_is_the_model(read_model_files("org/model-GGUF:Q4_K_M", tokenizer="org/model"))
    with pytest.raises(SetupError, match="Give --tokenizer the model that"):
        read_model_files("org/model-GGUF:Q4_K_M")


def test_a_gguf_file_has_the_files_beside_it(tmp_path):
    folder = shutil.copytree(models.folder("qwen"), tmp_path / "model")
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert_is_the_model(read_model_files(str(folder / "model.gguf")))
    with pytest.raises(SetupError, match="There is no folder"):
        read_model_files(str(folder / "other.gguf"))


def test_a_model_in_a_bucket_is_read_without_its_weights(monkeypatch):
    files = files_in(models.folder("qwen"))
    objects, fetched = {f"team/chat/{name}": body for name, body in files.items()}, set()
    with bucket(objects | {"team/chat/model.safetensors": b"weights"}, fetched) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert_is_the_model(found := read_model_files("s3://models/team/chat"))
        assert fetched == objects.keys()
        assert_transformers_refuses(found, "no model from object storage")
        with pytest.raises(SetupError, match="s3://models/team/cha holds no model's files"):
            read_model_files("s3://models/team/cha")


def test_a_cached_model_starts_when_the_hub_denies_access_unless_a_file_is_in_doubt(hub, tmp_path):
    read_model_files("org/model")
    shutil.rmtree(tmp_path / "models--org--model/.no_exist")  # As after `hf download`.
    for hub.denial in [(401, "GatedRepo"), (401, None), (403, "GatedRepo")]:
        assert_is_the_model(read_model_files("org/model"))
    (config,) = tmp_path.glob("*/snapshots/*/generation_config.json")
    config.unlink()
    for name in ("org/model", "org/never-fetched"):
        with pytest.raises(SetupError, match=r"denies access.* Set HF_TOKEN"):
            read_model_files(name)
    config.with_name("model.safetensors").touch()
    assert read_model_files("org/model").generation_config == {}
