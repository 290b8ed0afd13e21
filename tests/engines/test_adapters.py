"""A base model and LoRA adapters for it, with real weights on the transformers engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.gateway import NAME, serve
from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.engines.choose import create_engine

pytestmark = pytest.mark.slow

PROMPT = [464, 7850, 8278, 287, 262, 1755, 290]


def greedy(network):
    ids = torch.tensor([PROMPT])
    return network.generate(input_ids=ids, do_sample=False, max_new_tokens=8)[
        0, len(PROMPT) :
    ].tolist()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """For each name, its folder and what peft itself generates with it."""
    found = {NAME: (None, greedy(AutoModelForCausalLM.from_pretrained(models.BASE)))}
    for seed, (name, module) in enumerate([("sql.v1", "c_attn"), ("org/poems", "c_fc")]):
        torch.manual_seed(seed)
        config = LoraConfig(
            target_modules=[module], lora_alpha=64, init_lora_weights=False, fan_in_fan_out=True
        )
        network = get_peft_model(AutoModelForCausalLM.from_pretrained(models.BASE), config).eval()
        network.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        found[name] = (folder, greedy(network))
    return found


def test_requests_that_run_side_by_side_each_get_their_own_adapters_tokens(tuned):
    adapters = [f"{name}={folder}" for name, (folder, _) in tuned.items() if folder]
    flags = ["--engine", "transformers", "--enable-lora", "--lora-modules", *adapters]
    with serve(models.BASE, *flags) as server, ThreadPoolExecutor(6) as threads:
        client = server.wait().client

        def complete(name):
            fields = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
            return client.ok("/v1/completions", model=name, **fields)["choices"][0]["token_ids"]

        expected = [ids for _, ids in tuned.values()]
        assert len({tuple(ids) for ids in expected}) == 3
        assert list(threads.map(complete, [*tuned] * 2)) == expected * 2
        assert client.openai.models.retrieve("org/poems").parent == NAME


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.BASE, {"lora_modules": "a={empty}"}, "Cannot load the adapter 'a'"),
        (models.SMOL, {"lora_modules": "a={adapter}"}, "adapter 'a'"),
        (
            "qwen",
            {"lora_modules": "a=b", "engine": "auto", "upstream": "http://127.0.0.1:9"},
            "Give --lora-modules to `vllm serve`",
        ),
    ],
)
def test_an_adapter_that_cannot_be_served_stops_the_start(tuned, tmp_path, model, options, message):
    folders = {"empty": tmp_path, "adapter": tuned["sql.v1"][0]}
    options = {name: value.format(**folders) for name, value in options.items()}
    settings = PipelineSettings(model=models.folder(model), **{"engine": "transformers", **options})
    with pytest.raises(SetupError, match=message):
        asyncio.run(create_engine(settings, models.model(model)).start())
