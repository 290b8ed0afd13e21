"""Two steps of examples/grpo. Each token has the logprob of the weights that it is labelled with.

SmolLM2 is cheap enough for this, but never solves a task, so a stand-in gives the rewards.
"""

import asyncio
import json
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import models, tiny_networks
from tests.support.vllm import Weights, gateway_with_vllm

pytestmark = pytest.mark.slow

FLAGS = f"""--model {models.SMOL} --dtype float32 --steps 2 --groups 1 --group-size 2 --held-out 1
--layers 2 --learning-rate 1e-3 --keep-checkpoints""".split()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(models.ROOT / "examples/grpo")
    names = ("agent", "gateway", "tasks", "train", "trainer")
    return SimpleNamespace(**{name: __import__(name) for name in names})


@pytest.fixture
def options(example, monkeypatch, tmp_path):
    rewards = cycle([0.0, 1.0])
    monkeypatch.setattr(example.tasks.Task, "reward", lambda *_: next(rewards))
    monkeypatch.setattr(example.agent, "MOST_TOKENS", 8)
    return example.train.read_options([*FLAGS, "--out", str(tmp_path)])


def differences(network, trajectory):
    """Between the recorded logprobs of the sampled tokens and those of a forward pass."""
    expected = tiny_networks.plain_logprobs(network, trajectory["token_ids"])
    rows = zip(expected, trajectory["logprobs"][1:], trajectory["loss_mask"][1:], strict=True)
    return [abs(plain - recorded) for plain, recorded, is_sampled in rows if is_sampled]


def check_run(folder):
    sources = {"default": models.SMOL, "step-1": folder / "step-1"}
    networks = {
        version: AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        for version, source in sources.items()
    }
    for step, (version, other) in enumerate([("default", "step-1"), ("step-1", "default")], 1):
        trajectories = json.loads((folder / f"trajectories-{step}.json").read_text())
        assert sorted(trajectory["reward"] for trajectory in trajectories) == [0, 1]
        for trajectory in trajectories:
            labels = {
                place: span["version"]
                for span in trajectory["weight_versions"]
                for place in range(span["start"], span["end"])
            }
            sampled = [place for place, mask in enumerate(trajectory["loss_mask"]) if mask]
            assert labels == dict.fromkeys(sampled, version)
            assert max(differences(networks[version], trajectory)) < 1e-3
        assert max(differences(networks[other], trajectories[0])) > 1e-2
    assert (folder / "rewards.png").stat().st_size


def test_two_steps_on_transformers(example, options, monkeypatch):
    monkeypatch.setenv("TOKENWAY_TOOL_CALL_PARSER", "hermes")
    example.train.main(options)
    check_run(options.out)


@pytest.mark.vllm
@pytest.mark.weights
def test_two_steps_on_vllm(example, options):
    flags = ["--served-model-name", "agent", "--tool-call-parser", "hermes"]
    flags += ["--record", "sessions", "--engine-control"]
    with gateway_with_vllm(models.SMOL, Weights("float32"), *flags) as server:
        gateway = example.gateway.Gateway(server.wait().client.url)
        asyncio.run(example.train.train(gateway, options))
    check_run(options.out)


def test_a_tree_of_trajectories_scores_each_as_a_pass_of_its_own_does(example):
    network, tree = tiny_networks.network("llama"), example.trainer.TokenTree()
    branches = {1.0: [5, 6, 7, 8, 9], -0.25: [5, 6, 7, 10, 9], 0.5: [5, 11, 7, 8]}
    expected = 0
    for advantage, ids in branches.items():
        tree.add({"token_ids": ids, "loss_mask": [0, 0] + [1] * (len(ids) - 2)}, advantage)
        expected += advantage * sum(tiny_networks.plain_logprobs(network, ids)[1:])
    found = torch.tensor(list(tree.weights.values())) @ tree.logprobs(network)
    assert len(tree.ids) == 10
    assert found.item() == pytest.approx(expected, abs=1e-3)


def test_a_reply_is_rewarded_for_the_right_value_alone(example):
    task = example.tasks.Task("", {}, "Oslo", ["Oslo", "Lima"])
    replies = ["It is oslo.", "Lima.", "Oslo or Lima.", ""]
    assert [task.reward(reply) for reply in replies] == [1, 0, 0, 0]


def test_the_held_out_tasks_share_nothing_with_the_training_ones(example):
    def parts(topics):
        values = [value for values in topics.facts.values() for value in values]
        return {*topics.names, *topics.relations, *topics.facts, *values, *topics.wordings}

    assert parts(example.tasks.TRAINING).isdisjoint(parts(example.tasks.HELD_OUT))
