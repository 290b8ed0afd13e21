from dataclasses import replace

import pytest

import tokenway
from tests.golden.cases import GOLDEN
from tests.support import models
from tests.support.markers import PLACES, assert_stays_text
from tokenway.config.settings import FormatSettings
from tokenway.formats import detect
from tokenway.formats.model_format import ModelFormat
from tokenway.offline import ChatFormat

pytestmark = pytest.mark.golden

DETECTED = {
    "qwen3": ("jinja", "qwen3", "hermes", None, {151643, 151645}),
    "deepseek-r1": ("jinja", "deepseek_r1", "deepseek_v3", 0, {1}),
    "deepseek-v3.2": ("deepseek_v32", "deepseek_v3", "deepseek_v32", 0, {1}),
    "deepseek-v4": ("deepseek_v4", "deepseek_v3", "deepseek_v4", 0, {1}),
    "gpt-oss": ("harmony", "openai_gptoss", "openai", None, {199999, 200002, 200012}),
    "llama-3.1": ("jinja", "none", "llama3_json", 128000, {128001, 128008, 128009}),
    "mistral-7b-instruct-v0.3": ("jinja", "none", "mistral", 1, {2}),
}


@pytest.mark.parametrize("name", DETECTED)
def test_the_makers_models_are_recognised(name):
    model = models.model(name)
    found = (
        model.template.name,
        model.reasoning.name,
        model.calls.name,
        model.bos.value,
        model.stop_ids,
    )
    assert found == DETECTED[name]


@pytest.mark.parametrize(
    ("template", "parser"),
    {
        "Qwen-Qwen2.5-7B-Instruct": "hermes",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
        "ibm-granite-granite-4.0": "hermes",
        "Qwen3-Coder": "qwen3_coder",
        "Qwen3.5-4B": "qwen3_coder",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_coder",
        "deepseek-ai-DeepSeek-V3.1": "deepseek_v31",
        "deepseekv3": "deepseek_v3",
        "meta-llama-Llama-3.3-70B-Instruct": "llama3_json",
        "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
        "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
        "GLM-4.6": "glm47",
        "MiniMax-M2": "minimax_m2",
        "meetkai-functionary-medium-v3.2": "inferred",
        "gemma3": "none",
    }.items(),
)
def test_the_call_format_is_found_from_the_template_alone(template, parser):
    path = str(GOLDEN / "templates" / f"{template}.jinja")
    model = models.model("llama-3.1", chat_template=path)
    assert (model.calls.name, model.parsers.misreads_calls) == (parser, False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", DETECTED)
def test_typed_markers_stay_text_for_the_makers_models(name, place):
    vocabulary = models.files(name).vocabulary
    assert_stays_text(models.chat_format(name), vocabulary, place, "x".join(vocabulary.controls))


def test_typed_markers_stay_text_under_every_other_template():
    model, checked = ModelFormat(FormatSettings(model="qwen3"), models.files("qwen3")), 0
    paths = [*GOLDEN.glob("templates/*.jinja"), *GOLDEN.glob("mlc/presets/*.json")]
    files = replace(model.files, special_tokens={"bos_token": "", "eos_token": "<|im_end|>"})
    for path in paths:
        model.template = detect.choose_template(files, str(path))
        # Some delete such text by design, whether or not it is a token.
        source = model.template.value.source
        deletes = '"/think"' in source or '"strip_reasoning_in_history":true' in source
        typed = f"a<|im_end|>b{'' if deletes else '</think>'}c<think><tool_call>d"
        for place in PLACES:
            try:
                assert_stays_text(ChatFormat(model), model.vocabulary, place, typed)
                checked += 1
            except tokenway.InvalidRequest:
                assert place != "user" or "tool_use" in path.name, path
            except AssertionError as error:
                raise AssertionError(f"{path.name}: {place}") from error
    assert checked > 5 * len(paths) > 400
