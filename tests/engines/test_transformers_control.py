"""Pausing the transformers engine, and changing its weights and adapters under running requests."""

import asyncio
import copy
import shutil
from pathlib import Path

import pytest

from tests.support.tiny_networks import (
    check,
    engine_for,
    expected_logprobs,
    folder,
    held,
    in_loop,
    network,
    prompt,
    reply,
    request,
    together,
)
from tokenway.core.errors import Aborted, InvalidRequest, Unavailable, UnknownModel


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["llama", "mixtral", "lfm2"])
@in_loop
async def test_each_token_has_the_logprob_and_the_label_of_the_weights_that_sampled_it(kind):
    async with engine_for(folder(kind)) as engine:
        await reply(engine, request(prompt(30)))
        running = await held(engine, request(prompt(30), max_tokens=10))
        await engine.load_weights(folder(kind, seed=1), "v1")
        await engine.resume()
        found = await running

        reports = [step.weight_versions for step in found.steps if step.weight_versions]
        (old, start, change), (new, changed, end) = reports[1]
        assert (len(reports), old, new, engine.weight_version) == (2, "default", "v1", "v1")
        assert start == 0 < change == changed < 10 < end
        before, after = (expected_logprobs(network(kind, seed=seed), found) for seed in (0, 1))
        assert found.logprobs == pytest.approx(before[:change] + after[change:], abs=1e-3)
        check(network(kind, seed=1), await reply(engine, request(prompt(30))))


@in_loop
async def test_loaded_weights_do_not_depend_on_their_file(tmp_path):
    path = shutil.copytree(folder("llama", seed=1), tmp_path / "checkpoint")
    async with engine_for(folder("llama")) as engine:
        await engine.load_weights(str(path), "v1")
        with (path / "model.safetensors").open("r+b") as file:
            file.write(bytes((path / "model.safetensors").stat().st_size))
        check(network("llama", seed=1), await reply(engine, request(prompt(9))))


@in_loop
async def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    (damaged := tmp_path / "damaged").mkdir()
    weights = Path(folder("llama"), "model.safetensors").read_bytes()
    (damaged / "model.safetensors").write_bytes(weights[:-100])
    reasons = {
        tmp_path / "absent": "no such folder",
        tmp_path: "neither model.safetensors nor",
        damaged: "Cannot read the checkpoint",
        adapter(tmp_path / "adapter", 1)[0]: "it is an adapter",
        folder("llama", num_hidden_layers=1): r"lacks model.layers.1.\S+ and 8 more",
        folder("llama", num_hidden_layers=3): "no place for model.layers.2",
        folder("llama", intermediate_size=16): r"shape \[32, 16\], and the model's has \[32, 32\]",
        folder("llama", tie_word_embeddings=False): "lm_head.weight differs",
    }
    async with engine_for(folder("llama")) as engine:
        for path, reason in reasons.items():
            with pytest.raises(InvalidRequest, match=reason):
                await engine.load_weights(str(path), "bad")
        found = await reply(engine, request(prompt(9)))
        assert found.steps[0].weight_versions[0].version == "default"
        check(network("llama"), found)


@in_loop
async def test_a_new_label_alone_reaches_the_next_token():
    async with engine_for(folder("llama")) as engine:
        engine.weight_version = "7"
        assert (await reply(engine, request([5]))).steps[0].weight_versions[0][:2] == ("7", 0)


@in_loop
async def test_each_mode_of_a_pause_treats_requests_as_vllm_does():
    async with engine_for(folder("llama")) as engine:
        running = await held(engine, request(prompt(9)))
        queued = asyncio.create_task(reply(engine, request(prompt(5))))
        await asyncio.sleep(0.05)
        assert engine.is_paused and not running.done() and not queued.done()

        await engine.pause("wait")
        passes = len(engine.passes)
        assert [len(one.ids) for one in (await running, await queued)] == [6, 6]
        assert len(engine.passes) == passes
        with pytest.raises(Unavailable, match="paused"):
            await reply(engine, request([5]))

        await engine.resume()
        assert not engine.is_paused
        running = await held(engine, request(prompt(9)))
        await engine.pause("abort")
        with pytest.raises(Aborted):
            await running
        with pytest.raises(Unavailable, match="paused"):
            await reply(engine, request([5]))
        await engine.resume()
        assert (await reply(engine, request(prompt(9)))).cached == 0


@in_loop
async def test_an_abort_ends_running_and_waiting_requests():
    async with engine_for(folder("llama"), "--max-num-seqs", "1") as engine:
        running = await held(engine, request(prompt(9)))
        waiting = asyncio.create_task(reply(engine, request(prompt(5))))
        await asyncio.sleep(0)
        await engine.pause("abort")
        errors = await asyncio.gather(running, waiting, return_exceptions=True)
        assert [type(error) for error in errors] == [Aborted, Aborted]
        await engine.resume()
        check(network("llama"), await reply(engine, request(prompt(9))))


def adapter(path, seed, base=None, module="v_proj"):
    """Its folder, and the network with it."""
    import peft
    import torch

    base = copy.deepcopy(base or network("llama"))
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=[module], lora_alpha=64, init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config).eval()).save_pretrained(path)
    return str(path), tuned


@in_loop
async def test_adapters_come_and_go_and_share_no_prefix(tmp_path):
    (first_path, first), (second_path, second) = (adapter(tmp_path / str(s), s) for s in (1, 2))
    ids = prompt(30)
    async with engine_for(folder("llama")) as engine:
        await engine.load_adapter("a", first_path)
        plain, tuned = await together(engine, [request(ids), request(ids, adapter="a")])
        check(network("llama"), plain)

        running = await held(engine, request(ids, adapter="a"))
        await engine.load_adapter("a", second_path)
        await engine.resume()
        check(first, tuned, await running)
        check(second, await reply(engine, request(ids, adapter="a")))
        assert engine.adapters == {"a": second_path}

        await engine.load_weights(folder("llama", seed=1), "v1")
        _, on_new_weights = adapter(tmp_path / "new", 2, network("llama", seed=1))
        check(on_new_weights, await reply(engine, request(ids, adapter="a")))

        await engine.unload_adapter("a")
        assert engine.adapters == {}
        assert not [name for name in engine.network._network.state_dict() if "lora" in name]
        for attempt in (reply(engine, request(ids, adapter="a")), engine.unload_adapter("a")):
            with pytest.raises(UnknownModel):
                await attempt
        check(network("llama", seed=1), await reply(engine, request(prompt(9, 1))))


@in_loop
async def test_an_adapter_that_does_not_load_changes_nothing(tmp_path):
    good_path, good = adapter(tmp_path / "good", 1)
    unfit = [
        adapter(tmp_path / "other", 1, network("bloom"), "dense")[0],
        adapter(tmp_path / "wide", 1, network("llama", hidden_size=64))[0],
        str(tmp_path),
    ]
    async with engine_for(folder("llama")) as engine:
        for expected, name in ((network("llama"), None), (good, "a")):
            for seed, path in enumerate(unfit):
                with pytest.raises(InvalidRequest, match="adapter 'a'"):
                    await engine.load_adapter("a", path)
                check(expected, await reply(engine, request(prompt(9, seed), adapter=name)))
            await engine.load_adapter("a", good_path)
