"""What the gateway finds out about a replica's engine: its ranks, its logprobs and its weights."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support import models
from tests.support.gateway import in_thread, wait_for
from tests.support.replica import FakeReplica
from tests.support.replies import joined
from tests.support.requests import assistant, user
from tests.support.steps import noted_steps
from tokenway.engines.replicas.vllm import dialect
from tokenway.engines.vllm_params import to_logprob

TEXT = "One two three four five six seven eight nine ten"


@contextmanager
def behind_a_gateway(health_interval=0.1, **fields):
    with FakeReplica("qwen", TEXT) as replica:
        vars(replica).update(fields)
        with in_thread("qwen", upstream=[replica.url], health_interval=health_interval) as client:
            yield client, replica


def ranks_of_conversations(client, replica):
    """For each of some conversations, the ranks that its turns asked for."""
    found = []
    for number in range(24):
        history = [user(f"Topic {number}")]
        replica.asked_ranks.clear()
        for _ in range(2):
            client.chat(messages=history, max_tokens=1)
            history += [assistant("So."), user("More")]
        found.append(tuple(replica.asked_ranks))
    return set(found)


def mode_through(client):
    with noted_steps() as steps:
        client.chat(logprobs=True, max_tokens=1)
    return steps[0].logprobs_mode


@pytest.mark.parametrize(("ranks", "homes"), [(1, [None]), (4, range(4))])
def test_a_conversation_keeps_its_rank_and_conversations_spread(ranks, homes):
    with behind_a_gateway(ranks=ranks) as (client, replica):
        assert ranks_of_conversations(client, replica) == {(home, home) for home in homes}


def test_while_a_rank_is_stuck_no_conversation_is_held_to_one():
    with behind_a_gateway(ranks=2) as (client, replica):
        replica.has_stuck_rank = True
        wait_for(lambda: client.chat(max_tokens=1) and replica.asked_ranks[-1] is None)
        replica.has_stuck_rank = False
        wait_for(lambda: client.chat(max_tokens=1) and replica.asked_ranks[-1] is not None)


def test_a_replica_that_has_lost_ranks_unseen_fails_no_request():
    with behind_a_gateway(health_interval=60, ranks=4) as (client, replica):
        replica.ranks = 1
        assert ranks_of_conversations(client, replica) <= {(0, 0), (None, None)}


@pytest.mark.parametrize(
    ("refusal", "ranks"),
    [
        ("data_parallel_rank 65535 is out of range [0, 3).", [0, 1, 2]),
        ("rank 65535 is not connected to this frontend; connected ranks: [4, 5]", [4, 5]),
        ("data_parallel_rank 65535 is wrong.", []),
    ],
)
def test_the_ranks_are_those_that_a_refusal_lists(refusal, ranks):
    assert list(dialect.ranks_in(refusal)) == ranks


def test_a_restarted_replica_is_looked_at_afresh():
    with behind_a_gateway() as (client, replica):
        assert mode_through(client) == "raw_logprobs"
        replica.stop()
        wait_for(lambda: client.status("/health") == 503)
        replica.ranks, replica.logprobs_mode, replica.is_dead = 2, "processed_logprobs", False
        wait_for(lambda: client.status("/health") == 200)
        assert mode_through(client) == "processed_logprobs"
        assert ranks_of_conversations(client, replica) == {(0, 0), (1, 1)}


def test_another_engine_behind_a_busy_address_is_noticed(monkeypatch):
    monkeypatch.setattr(dialect, "FRESH_SECONDS", 0.2)
    with behind_a_gateway() as (client, replica):
        replica.logprobs_mode = "processed_logits"
        wait_for(lambda: mode_through(client) == "processed_logits")


def test_a_replica_that_returns_sampling_masks_joins_and_its_needs_are_named():
    with behind_a_gateway(returns_masks=True) as (client, replica):
        assert client.try_chat(top_k=20).status_code == 200
        for fields, param in [({}, "top_k"), ({"top_k": 20, "temperature": 0}, "temperature")]:
            response = client.try_chat(**fields)
            assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert len(replica.requests) == 1


def test_a_generation_that_a_pause_aborts_tells_the_versions_of_both_its_parts():
    with (
        behind_a_gateway(weight_version="old", delay=0.1) as (client, replica),
        ThreadPoolExecutor() as threads,
        noted_steps() as steps,
    ):
        stream = threads.submit(client.chunks)
        wait_for(lambda: steps)
        replica.pause, replica.weight_version = "abort", "new"
        time.sleep(0.3)
        replica.pause, replica.delay = None, 0
        assert joined(stream.result())["choices"][0]["content"] == TEXT
    done = len(replica.requests[-1]["token_ids"]) - len(replica.requests[0]["token_ids"])
    assert [step.weight_versions for step in steps if step.weight_versions] == [
        [("old", 0, done)],
        [("new", 0, len(replica.script) - done)],
    ]


def mode_of(rows, size):
    return dialect.mode_of([to_logprob(0, enumerate(row), 2) for row in rows], size)


@pytest.mark.parametrize(
    "rows",
    [[], [(-0.7, -0.7)], [(-0.1,)], [(0.0, None), (-0.1, -3.0)], [(-4.0, -5.0)]],
    ids=["nothing", "a tie", "no second", "both cut and not", "too flat to tell from logits"],
)
def test_a_mode_is_not_guessed(rows):
    assert mode_of(rows, 50_000) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", [models.SMOL, models.BASE])
def test_each_mode_is_known_by_a_real_models_numbers(name):
    """GPT-2's logits are all below zero, as logprobs are."""
    import torch
    from transformers import AutoModelForCausalLM

    prompt = models.model(name).encode_raw(dialect._PREDICTABLE, add_bos=True).tolist()
    made = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(
        torch.tensor([prompt]),
        do_sample=True,
        top_k=1,
        temperature=1.0,
        max_new_tokens=4,
        output_logits=True,
        output_scores=True,
        return_dict_in_generate=True,
    )
    for stage, logits in [("raw", torch.cat(made.logits)), ("processed", torch.cat(made.scores))]:
        for kind, values in [("logits", logits), ("logprobs", logits.log_softmax(-1))]:
            assert mode_of(values.topk(2).values.tolist(), logits.shape[1]) == f"{stage}_{kind}"
