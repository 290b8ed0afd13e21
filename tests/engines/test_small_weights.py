"""Each kind of model once on the transformers engine, in this process and on small weights.

The slow tests beside this file try real chat models, and compare with the reference libraries.
torch is imported only by the process that runs these tests.
"""

import shutil

import pytest

from tests.support import models, vision
from tests.support.gateway import NAME, in_thread
from tests.support.requests import user

PROMPT = [504, 6290, 8739, 281, 260, 3163]


def served(model, **options):
    return in_thread(model, engine="transformers", engine_args=["--device", "cpu"], **options)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A random model with an adapter, and the tokens that the libraries generate by each name."""
    import peft
    import torch
    import transformers

    def greedy(network):
        ids = network.generate(input_ids=torch.tensor([PROMPT]), do_sample=False, max_new_tokens=6)
        return ids[0, len(PROMPT) :].tolist()

    root = tmp_path_factory.mktemp("tuned")
    folder = shutil.copytree(models.folder("qwen"), root / "model")
    size = models.model("qwen").vocabulary_size
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=size, initializer_range=0.5, **vision.LAYERS)
    (network := transformers.LlamaForCausalLM(config).eval()).save_pretrained(folder)
    expected = {NAME: greedy(network)}
    lora = peft.LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    (network := peft.get_peft_model(network, lora).eval()).save_pretrained(root / "adapter")
    expected["sql"] = greedy(network)
    with served(str(folder), lora_modules=f"sql={root / 'adapter'}") as client:
        yield client, expected


def test_a_model_and_its_adapter_give_the_tokens_of_generate(tuned):
    client, expected = tuned
    assert expected[NAME] != expected["sql"]
    fields = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    for name, ids in expected.items():
        assert client.ok("/v1/completions", model=name, **fields)["choices"][0]["token_ids"] == ids


def test_a_grammar_binds_even_a_random_model(tuned):
    client, _ = tuned
    wanted = {"structured_outputs": {"choice": ["Berlin", "Paris"]}, "max_tokens": 10}
    reply = client.ok("/v1/completions", prompt=PROMPT, seed=1, **wanted)
    assert reply["choices"][0]["text"] in ("Berlin", "Paris")


def test_a_picture_is_expanded_and_reaches_the_network():
    def ask(colour):
        messages = [user([vision.image(vision.picture(colour))])]
        reply = client.chat(messages=messages, max_tokens=1, temperature=0, logprobs=True)
        written = len(client.render(messages=messages)["token_ids"])
        assert reply["usage"]["prompt_tokens"] == written - 1 + vision.IMAGE_TOKENS
        return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    with served(vision.folder_with_weights()) as client:
        assert ask("red") == ask("red") != ask("blue")


def test_an_embedder_ranks_the_answer_first():
    documents = ["Tea is brewed from leaves.", "Berlin has 3.5 million people."]
    with served(models.EMBEDDER) as client:
        assert len(client.ok("/v1/embeddings", input="Hi")["data"][0]["embedding"]) == 384
        reply = client.ok("/v1/rerank", query="How many live in Berlin?", documents=documents)
    assert [result["index"] for result in reply["results"]] == [1, 0]
