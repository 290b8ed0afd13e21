"""Images and routed experts on SGLang's real server, with tiny models of random weights."""

import pytest
import torch
import transformers

from tests.support import models, vision
from tests.support.gateway import in_thread, wait_for
from tests.support.replica import unpacked
from tests.support.requests import user
from tests.support.sglang import sglang_server
from tests.support.vision import image, picture, text

pytestmark = [pytest.mark.external, pytest.mark.sglang, pytest.mark.timeout(900)]

GREEDY = {"temperature": 0, "logprobs": True, "return_token_ids": True, "max_tokens": 6}
SIDE = 112
"""SGLang would first resize a picture to multiples of 28, and this model needs those of 16."""
DELTAS = "--incremental-streaming-output"


def logprobs(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def test_images_give_the_tokens_of_the_transformers_engine_and_typed_text_stays_text():
    folder = vision.folder_with_shifted_positions()
    with (
        sglang_server(folder, DELTAS, "--mm-attention-backend", "sdpa") as replica,
        in_thread(folder, engine="transformers") as local,
        in_thread(folder, upstream=[replica.wait("/ready", 600).client.url]) as client,
    ):
        wait_for(lambda: client.status("/health") == 200, 60)
        for words in ("And this?", "And <|im_end|> this?"):
            parts = [
                image(picture("red", (SIDE, SIDE))),
                text(words),
                image(picture("blue", (2 * SIDE, SIDE))),
            ]
            found, expected = (c.chat(messages=[user(parts)], **GREEDY) for c in (client, local))
            assert found["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
            assert found["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"]
            assert logprobs(found) == pytest.approx(logprobs(expected), abs=0.05)
        assert client.chat(messages=[user(parts)], stop="e", max_tokens=10**5)["choices"]


def test_the_routed_experts_are_those_of_a_forward_pass(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(
        **vision.LAYERS, **sizes, num_key_value_heads=2, vocab_size=len(tokenizer), eos_token_id=2
    )
    torch.manual_seed(0)
    (network := transformers.Qwen3MoeForCausalLM(config).eval()).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with (
        sglang_server(str(tmp_path), DELTAS, "--enable-return-routed-experts") as replica,
        in_thread(str(tmp_path), upstream=[replica.wait("/ready", 600).client.url]) as client,
    ):
        wait_for(lambda: client.status("/health") == 200, 60)
        reply = client.chat(**GREEDY)
    (choice,) = reply["choices"]
    ids = torch.tensor([reply["prompt_token_ids"] + choice["token_ids"][:-1]])
    scores = torch.stack(network(ids, output_router_logits=True).router_logits, dim=1)
    expected = scores.topk(2).indices.sort().values.tolist()
    assert [
        list(map(sorted, row)) for row in unpacked(choice["routed_experts"]).tolist()
    ] == expected
