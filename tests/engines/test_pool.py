import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from yarl import URL

from tests.support import models
from tests.support.gateway import events_of, free_port, in_thread, wait_for
from tests.support.pauses import despite_a_pause
from tests.support.replica import FakeReplica, experts_for, unpacked
from tests.support.replies import joined
from tests.support.requests import THINK, assistant, schema_format, system, user
from tokenway.config.settings import PipelineSettings
from tokenway.engines.replicas import members
from tokenway.engines.replicas.replica import Replica

THOUGHT, ANSWER = "One two 🦉 three four five six seven", '{"numbers": [1, 2, 3, 4, 5, 6, 7]}'
SCRIPT = f"{THOUGHT}</think>{ANSWER}"
QUICK = {"health_interval": 0.1, "health_timeout": 1}


@contextmanager
def cluster(**options):
    """A gateway, the replica that the test conversation goes to, and the other one."""
    with (
        FakeReplica("v32", SCRIPT) as one,
        FakeReplica("v32", SCRIPT) as two,
        in_thread("v32", upstream=[one.url, two.url + "/v1"], **QUICK | options) as client,
    ):
        client.chat()
        first, second = (one, two) if one.requests else (two, one)
        first.requests.clear()
        yield client, first, second


@pytest.mark.parametrize("fault", ["reset", "clean end", "abort", "silence", 500])
def test_a_stream_outlives_its_replica(fault):
    with cluster() as (client, first, second):
        failovers = client.metric("tokenway_failovers_total")
        first.fault, first.fault_after = fault, 4  # In the middle of the owl.
        reply = joined(client.chunks(max_tokens=100, min_tokens=9, return_token_ids=True, **THINK))
        (choice,), usage = reply["choices"], reply["usage"]
        assert (choice["reasoning"], choice["content"], choice["token_ids"]) == (
            THOUGHT,
            ANSWER,
            first.script,
        )
        (original,), (resumed,) = first.requests, second.requests
        assert resumed["token_ids"] == original["token_ids"] + first.script[:4]
        assert (
            resumed["sampling_params"]["max_tokens"],
            resumed["sampling_params"]["min_tokens"],
        ) == (96, 5)
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
            len(original["token_ids"]),
            len(first.script),
        )
        assert client.metric("tokenway_failovers_total") == failovers + 1


def test_the_thinking_budget_is_not_reset_by_a_failover():
    with cluster() as (client, first, _):
        first.fault, first.fault_after = "reset", 6
        usage = client.chat(thinking_token_budget=8, **THINK)["usage"]
        assert usage["completion_tokens_details"]["reasoning_tokens"] == 8


@pytest.mark.parametrize(("tokens", "survives"), [(3, True), (20, False)])
def test_under_a_grammar_only_a_thought_can_be_continued(tokens, survives):
    with cluster() as (client, first, second):
        first.fault, first.fault_after = "reset", tokens
        events = events_of(
            client.try_chat(stream=True, **THINK, **schema_format({"type": "object"}))
        )
        assert ("error" not in events[-1]) == survives == bool(second.requests)


def test_with_no_replica_left_a_stream_ends_in_an_error():
    with cluster() as (client, first, second):
        first.fault = second.fault = "clean end"
        first.fault_after = second.fault_after = 3
        *chunks, last = events_of(client.try_chat(stream=True))
        assert last["error"]["code"] == "engine_unavailable"
        assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])


@pytest.mark.parametrize("fault", ["reset", "frozen", 429])
def test_a_request_that_gets_no_token_is_tried_elsewhere(fault):
    with cluster() as (client, first, _):
        first.fault = fault
        reply = client.chat(**THINK)
        assert reply["choices"][0]["message"]["content"] == ANSWER
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2


def test_a_refusal_inside_a_200_stream_becomes_a_400():
    with cluster(health_interval=60) as (client, first, second):
        first.fault = 400
        assert client.try_chat(stream=True).status_code == 400
        assert second.requests == []


@pytest.mark.parametrize("fault", ["clean end", "silence"])
def test_a_replica_that_yields_no_tokens_leaves_the_rotation_and_returns(fault):
    with FakeReplica("v32") as replica, in_thread("v32", upstream=[replica.url], **QUICK) as client:
        series = f'tokenway_replica_healthy{{replica="{replica.url}"}}'
        assert (client.status("/health"), client.metric(series)) == (200, 1)
        replica.fault = fault
        wait_for(lambda: client.status("/health") == 503)
        assert (client.status("/live"), client.try_chat().status_code, client.metric(series)) == (
            200,
            503,
            0,
        )
        replica.fault = None
        wait_for(lambda: client.status("/health") == 200)
        assert client.openai.models.list().data[0].max_model_len == 2000


def test_a_replica_that_starts_later_is_picked_up():
    port = free_port()
    with in_thread("v32", upstream=[f"http://127.0.0.1:{port}"], **QUICK) as client:
        assert client.status("/health") == 503
        with FakeReplica("v32", port=port):
            wait_for(lambda: client.status("/health") == 200)


@pytest.mark.parametrize(
    ("family", "fault", "key", "cause"),
    [
        ("r1", None, None, "another vocabulary"),
        ("v32", "no route", None, "--enable-scale-out"),
        ("v32", None, "k", "--upstream-api-key"),
    ],
)
def test_an_unfit_replica_is_refused_with_the_cause(family, fault, key, cause):
    with FakeReplica(family, key=key) as replica:
        replica.fault = fault
        with in_thread("v32", upstream=[replica.url]) as client:
            response = client.try_chat()
    assert (response.status_code, replica.requests) == (503, [])
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("owned_by", "family", "told"),
    [
        ("llamacpp", "r1", "is llama.cpp, which cannot be a replica"),
        ("library", "v32", "is Ollama, which cannot be a replica"),
        ("acme", "v32", "whose models are owned by 'acme', which cannot be a replica"),
    ],
)
def test_another_kind_of_server_is_told_what_it_is(owned_by, family, told):
    with FakeReplica(family) as replica:
        replica.owned_by, replica.fault = owned_by, "no route"
        with in_thread("v32", upstream=[replica.url]) as client:
            message = client.try_chat().json()["error"]["message"]
    assert told in message
    assert not ("vocabulary" in message or "--enable-scale-out" in message)


def test_a_proxy_of_vllm_may_have_any_name():
    with FakeReplica("v32") as replica:
        replica.owned_by = "acme"
        with in_thread("v32", upstream=[replica.url], **QUICK) as client:
            assert client.try_chat().status_code == 200
            replica.fault = "no route"
            wait_for(lambda: "--enable-scale-out" in client.http.get("/health").text)


def test_replicas_get_their_own_key_not_the_clients():
    with (
        FakeReplica("v32", key="theirs") as replica,
        in_thread(
            "v32", upstream=[replica.url], upstream_api_key="theirs", api_key=["ours"]
        ) as client,
    ):
        assert client.try_chat().status_code == 200


def test_the_turns_of_a_conversation_stay_together_and_conversations_spread():
    with cluster() as (client, first, _):
        homes = set()
        for number in range(16):
            history, before = (
                [system("Shared rules."), user(f"Topic {number}")],
                len(first.requests),
            )
            for _ in range(3):
                client.chat(messages=history, max_tokens=1)
                history += [assistant("So."), user("More")]
            homes.add(len(first.requests) - before)
        assert homes == {0, 3}


@pytest.mark.slow
def test_a_name_with_many_addresses_is_many_replicas_and_may_change(monkeypatch):
    addresses = ["127.0.0.2", "127.0.0.3"]

    async def resolve(url):
        return list(addresses)

    monkeypatch.setattr(members, "resolve", resolve)
    with (
        FakeReplica("v32", SCRIPT, addresses[0]) as one,
        FakeReplica("v32", SCRIPT, addresses[1], one.port) as two,
        in_thread("v32", upstream=[f"http://localhost:{one.port}"], **QUICK) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        one.delay = two.delay = 0.05
        replies = [threads.submit(client.chat, messages=[user(str(n))], **THINK) for n in range(16)]
        wait_for(lambda: len(one.requests) + len(two.requests) == 16)
        assert one.requests
        assert two.requests
        addresses.pop(0)
        one.fault = "silence"
        assert {reply.result()["choices"][0]["message"]["content"] for reply in replies} == {ANSWER}
        wait_for(lambda: one.url not in client.http.get("/metrics").text)


def test_a_pause_of_the_gateway_does_not_make_a_replica_look_frozen():
    settings, model = PipelineSettings(model="v32", health_timeout=1), models.model("v32")

    async def fault_of(url):
        with closing(Replica(settings, model, URL(url), "127.0.0.1")) as replica:
            await despite_a_pause(replica.check(), 1.2)
            return replica.fault

    with FakeReplica("v32") as fake:
        assert asyncio.run(fault_of(fake.url)) is None


def test_a_connection_that_closes_as_it_is_reused_loses_no_replica():
    with (
        FakeReplica("v32", "Hello.") as replica,
        in_thread("v32", upstream=[replica.url], health_interval=60) as client,
    ):
        replica.drops_reused = True
        replies = [client.chat()["choices"][0]["message"]["content"] for _ in range(4)]
        assert replies == ["Hello."] * 4
        assert replica.dropped
        assert len(replica.requests) == 4


def test_a_host_with_both_kinds_of_address_is_one_replica():
    assert asyncio.run(members.resolve(URL("http://localhost:1"))) == ["127.0.0.1"]


@pytest.mark.parametrize("end", [{}, {"stop": ["five"]}, {"thinking_token_budget": 3}], ids=repr)
def test_routed_experts_stay_aligned_across_a_failover_and_an_early_end(end):
    with FakeReplica("v32", SCRIPT) as one, FakeReplica("v32", SCRIPT) as two:
        one.tells_experts = two.tells_experts = True
        with in_thread("v32", upstream=[one.url, two.url], **QUICK) as client:
            client.chat(**THINK)
            first = one if one.requests else two
            first.fault, first.fault_after = "reset", 2
            reply = client.chat(
                return_token_ids=True, routed_experts_prompt_start=2, **end, **THINK
            )
    (choice,) = reply["choices"]
    expected = experts_for(reply["prompt_token_ids"] + choice["token_ids"])[2:]
    assert unpacked(choice["routed_experts"]).tolist() == expected.tolist()


def test_experts_cannot_start_beyond_the_prompt(gateway):
    error = gateway("v32").try_chat(routed_experts_prompt_start=999).json()["error"]
    assert (error["param"], error["code"]) == ("routed_experts_prompt_start", "invalid_request")
