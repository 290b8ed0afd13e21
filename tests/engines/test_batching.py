"""The transformers engine's batches and prefix cache. A plain forward pass is the reference."""

import math

import pytest

from tests.support.tiny_networks import (
    KINDS,
    SIZE,
    check,
    computed,
    engine_for,
    folder,
    in_loop,
    network,
    plain_logprobs,
    prompt,
    reply,
    request,
    together,
)
from tokenway.core.errors import GenerationFailed, InvalidRequest, SetupError

BATCHED = ("llama", "gemma3_text", "mixtral")
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4
"""Layers, keys and values, heads, their size, and float32."""


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", KINDS)
@in_loop
async def test_each_kind_of_network_shares_what_it_can_and_keeps_its_logprobs(kind):
    async with engine_for(folder(kind)) as engine:
        requests = [request(prompt(length, length)) for length in (1, 7, 40, 300)]
        replies = await together(engine, requests)
        assert max(map(len, engine.passes)) == (4 if kind in BATCHED else 1)
        check(network(kind), *replies)

        if kind == "mamba":  # transformers cannot go on from its state with several tokens.
            return

        computed(engine)
        history = replies[2].prompt + replies[2].ids
        further = await reply(engine, request(history + prompt(10), max_tokens=1))
        assert (further.cached, computed(engine)) == (len(history) - 1, 11)

        choices = await together(engine, [request(prompt(30, 3), max_tokens=3)] * 4)
        assert computed(engine) == 29 + 4 * 3
        assert [choice.cached for choice in choices] == [0, 29, 29, 29]

        edited = await reply(engine, request(history[:20] + prompt(5, 2)))
        assert edited.cached == (20 if kind in (*BATCHED, "bloom") else 0)
        check(network(kind), further, edited, *choices)


@in_loop
async def test_a_prefix_serves_only_its_own_salt_until_the_cache_is_reset():
    async with engine_for(folder("llama")) as engine:
        salts = ["a", "b", None, "a"]
        first = await together(engine, [request(prompt(40), salt) for salt in salts])
        assert [one.cached for one in first] == [0, 0, 0, 39]
        later = [await reply(engine, request(prompt(40), salt)) for salt in ("b", "c")]
        assert [one.cached for one in later] == [39, 0]
        await engine.reset_prefix_cache()
        assert (await reply(engine, request(prompt(40), "b"))).cached == 0


@in_loop
async def test_the_prefix_cache_can_be_switched_off():
    async with engine_for(folder("llama"), "--no-enable-prefix-caching") as engine:
        replies = await together(engine, [request(prompt(40))] * 2)
        replies.append(await reply(engine, request(prompt(40))))
        assert [one.cached for one in replies] == [0, 0, 0]


@in_loop
async def test_a_cached_prompt_still_gets_all_its_logprobs():
    async with engine_for(folder("llama")) as engine:
        ids = prompt(300)
        await reply(engine, request(ids))
        scored, _ = await together(engine, [request(ids, prompt_logprobs=0), request(prompt(50))])
        found = [entry.logprob for entry in scored.steps[0].prompt_logprobs]
        assert found == pytest.approx(plain_logprobs(network("llama"), ids), abs=1e-3)


@in_loop
async def test_the_least_recently_used_prefix_goes_when_the_memory_is_full():
    flags = ["--kv-cache-memory-bytes", str(300 * TOKEN_BYTES)]
    async with engine_for(folder("llama"), *flags) as engine:
        replies = [await reply(engine, request(prompt(100, s), max_tokens=1)) for s in "abacab"]
        assert [one.cached for one in replies] == [0, 0, 99, 0, 99, 0]


@in_loop
async def test_sequences_give_way_when_the_memory_is_full_and_one_alone_always_runs():
    flags = ["--kv-cache-memory-bytes", str(150 * TOKEN_BYTES)]
    async with engine_for(folder("llama"), *flags) as engine:
        requests = [request(prompt(10, seed), max_tokens=60) for seed in range(3)]
        replies = await together(engine, [*requests, request(prompt(200))])
        assert [len(one.ids) for one in replies] == [60, 60, 60, 6]
        assert computed(engine) > 3 * 69 + 205
        check(network("llama"), *replies)


@in_loop
async def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch():
    async with engine_for(folder("llama")) as engine:
        requests = [request(prompt(9, seed), seed=seed, max_tokens=20) for seed in range(4)]
        batched = await together(engine, requests)
        assert [one.ids for one in batched] == [(await reply(engine, r)).ids for r in requests]


@in_loop
async def test_processed_logprobs_are_those_after_the_cut_off():
    async with engine_for(folder("llama"), "--logprobs-mode", "processed_logprobs") as engine:
        found = await reply(engine, request(prompt(9), top_k=2, logprobs=2, temperature=2))
        for step in found.steps:
            assert step.logprobs_mode == "processed_logprobs"
            assert sum(math.exp(value) for _, value in step.logprobs[0].top) == pytest.approx(1)


@in_loop
async def test_a_request_that_fails_in_a_batch_hurts_no_other():
    async with engine_for(folder("llama")) as engine:

        def fail_on_zero(_, inputs, output):
            if (inputs[0] == 0).any():
                raise RuntimeError("out of memory")

        engine.network._network.get_input_embeddings().register_forward_hook(fail_on_zero)
        no_zero = {"logit_bias": {0: -100}}
        requests = [request(ids, **no_zero) for ids in (prompt(9), [5, 0], [SIZE], prompt(5, 1))]
        first, crashed, refused, last = await together(engine, requests, return_exceptions=True)
        assert (type(crashed), type(refused)) == (GenerationFailed, InvalidRequest)
        check(network("llama"), first, last)


@in_loop
async def test_a_network_that_mixes_tokens_outside_attention_is_not_batched(monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    monkeypatch.setattr(LlamaMLP, "forward", lambda _, states: states.cumsum(1))
    async with engine_for(folder("llama")) as engine:
        replies = await together(engine, [request(prompt(20), max_tokens=1)] * 2)
        assert engine.passes == [[20], [20]]
        check(network("llama"), *replies)


@pytest.mark.parametrize(("text", "size"), [("512", 512), ("1.5k", 1500), ("2G", 2 * 2**30)])
def test_the_memory_is_given_as_in_vllm(text, size):
    from tokenway.engines.transformers.options import read_generation_options

    assert read_generation_options([f"--kv-cache-memory-bytes={text}"]).cache_bytes == size
    with pytest.raises(SetupError, match="not a size"):
        read_generation_options([f"--kv-cache-memory-bytes=-{text}"])
