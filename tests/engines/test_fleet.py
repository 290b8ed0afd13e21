"""What one request may cost a fleet, and which replicas belong in it."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import permutations, product

import httpx
import openai
import pytest

from tests.support import models
from tests.support.gateway import NAME, events_of, free_port, in_thread, serve, wait_for
from tests.support.replica import POISON, FakeReplica
from tests.support.replies import joined
from tests.support.requests import schema_format, user
from tokenway.config.settings import PipelineSettings
from tokenway.engines.replicas import members
from tokenway.engines.replicas.identity import ModelChoice, Served

TEXT = '["One two three four five six seven eight nine ten"]'
QUICK = {"health_interval": 0.1, "health_timeout": 0.6}


@contextmanager
def fleet(count, roots=(), **options):
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(FakeReplica("qwen", TEXT, root=root))
            for root in roots or [None] * count
        ]
        upstream = [replica.url for replica in replicas]
        yield stack.enter_context(in_thread("qwen", upstream=upstream, **QUICK | options)), replicas


def dead(replicas):
    return sum(replica.is_dead for replica in replicas)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def is_in_rotation(client, replica):
    return client.metric(f'tokenway_replica_healthy{{replica="{replica.url}"}}') == 1


@pytest.mark.parametrize("dies_after", [0, 2])
@pytest.mark.parametrize(
    "fields",
    [{}, {"stream": True}, {"n": 64}, schema_format({"type": "array"})],
    ids=["buffered", "streamed", "many choices", "a grammar"],
)
def test_a_request_and_its_retries_kill_at_most_two_replicas(dies_after, fields):
    with fleet(6) as (client, replicas):
        for replica in replicas:
            replica.dies_after = dies_after
        responses = [client.try_chat(seed=POISON, **fields) for _ in range(5)]
        assert dead(replicas) == 2
        assert all('"error"' in response.text for response in responses)
        last = responses[-1].json()["error"]
        assert (responses[-1].status_code, last["code"]) == (422, "request_quarantined")
        assert "--quarantine" in last["message"]
        assert content(client.chat()) == TEXT


def test_the_prompts_of_one_request_do_not_each_get_a_replica_to_kill():
    with fleet(6) as (client, replicas):
        prompts = [f"prompt {number}" for number in range(40)]
        assert client.post("/v1/completions", prompt=prompts, seed=POISON).status_code == 503
        assert dead(replicas) == 2


def test_the_sdk_is_told_not_to_retry_and_the_refusal_ends():
    with fleet(6, quarantine=1.5) as (client, replicas):
        sdk = client.openai.with_options(max_retries=5)
        with pytest.raises(openai.InternalServerError, match="2 replicas were lost"):
            sdk.chat.completions.create(model=NAME, messages=[user("Hi")], seed=POISON)
        assert dead(replicas) == 2
        for replica in replicas:
            replica.dies_after = 99
        wait_for(lambda: client.try_chat(seed=POISON).status_code == 200)


@pytest.mark.slow
def test_a_retry_is_refused_by_every_worker():
    with ExitStack() as stack:
        replicas = [stack.enter_context(FakeReplica("qwen")) for _ in range(5)]
        for replica in replicas:
            replica.dies_after = 2  # A worker that has not seen the losses must not give a third.
        flags = [word for replica in replicas for word in ("--upstream", replica.url)]
        process = stack.enter_context(serve("qwen", *flags, "--workers", 2))
        wait_for(lambda: process.log.count('"serving ') == 2, 60)
        for _ in range(16):  # A new connection each time, which either worker may get.
            body = {"messages": [user("Hi")], "seed": POISON}
            httpx.post(f"{process.wait().client.url}/v1/chat/completions", json=body)
        assert dead(replicas) == 2


def restart(client, replicas):
    wait_for(lambda: not any(is_in_rotation(client, r) for r in replicas if r.is_dead))
    for replica in replicas:
        replica.is_dead = False
    wait_for(lambda: all(is_in_rotation(client, replica) for replica in replicas))


def stop_under_a_request(replicas, seconds):
    """Stops the replica that the request has come to, once it has sent some tokens."""
    (running,) = wait_for(lambda: [replica for replica in replicas if replica.requests])
    time.sleep(seconds)
    running.requests.clear()
    running.stop()
    return running


def test_a_request_under_which_two_replicas_were_drained_is_taken_once_they_are_back():
    with fleet(3) as (client, replicas), ThreadPoolExecutor() as threads:
        for replica in replicas:
            replica.script, replica.delay = [*range(1000, 1900), replica.script[-1]], 0.02
        stream = threads.submit(client.try_chat, stream=True)
        drained = [stop_under_a_request(replicas, seconds) for seconds in (0.2, 0.7)]
        assert "2 replicas were lost" in stream.result().text
        for replica in replicas:
            replica.delay = 0
        assert client.try_chat().status_code == 422
        restart(client, replicas)
        assert [client.try_chat().status_code for _ in range(2)] == [200, 200]
        assert not any(replica.requests for replica in replicas if replica not in drained)


def test_a_stream_outlives_a_rolling_restart_of_two_replicas():
    with fleet(3) as (client, replicas), ThreadPoolExecutor() as threads:
        for replica in replicas:
            replica.script, replica.delay = [*range(1000, 1900), replica.script[-1]], 0.02
        stream = threads.submit(client.chunks, return_token_ids=True)
        stop_under_a_request(replicas, 0.2)
        restart(client, replicas)
        stop_under_a_request(replicas, 0.7)
        for replica in replicas:
            replica.delay = 0
        assert joined(stream.result())["choices"][0]["token_ids"] == replicas[0].script


def losses_over_restarts(client, replicas, **fields):
    """The replicas that die each time that a killer's client retries, and then they restart."""
    for _ in range(3):
        statuses = [client.try_chat(seed=POISON, **fields).status_code for _ in range(3)]
        assert statuses[-1] == 422
        yield {replica for replica in replicas if replica.is_dead}
        restart(client, replicas)


@pytest.mark.parametrize(
    ("dies_after", "fields"),
    [
        ((0, 0), {}),
        ((20, 20), {}),
        ((20, 20), {"stream": True}),
        ((20, 0), {"stream": True}),
        ((20, 1), {}),
        ((20, 20), {"n": 4}),
    ],
    ids=["at once", "each time", "streamed", "at once again", "at one place", "many choices"],
)
def test_restarts_do_not_give_a_killer_a_third_replica(dies_after, fields):
    with fleet(4) as (client, replicas):
        die_in_turn(replicas, *dies_after)
        lost = losses_over_restarts(client, replicas, **fields)
        assert [len(each) for each in lost] == [2, 0, 0]


def test_a_killer_that_looks_drained_only_gets_one_of_its_two_replicas_once_more():
    with fleet(4) as (client, replicas):
        die_in_turn(replicas, 20, 40)
        first, second, third = losses_over_restarts(client, replicas)
        assert (len(first), len(second), second < first, third) == (2, 1, True, set())


def die_in_turn(replicas, first, later):
    """After so many tokens. A replica's death tells the others."""
    for replica in replicas:
        replica.script, replica.dies_after = [*range(1000, 1100), replica.script[-1]], first

        async def die(response, original=replica._die):
            for other in replicas:
                other.dies_after = later
            return await original(response)

        replica._die = die


def test_a_request_whose_two_replicas_were_replaced_is_taken_by_a_new_one(monkeypatch):
    addresses = [f"127.0.0.{number}" for number in (2, 3, 4)]

    async def resolve(url):
        return list(addresses)

    monkeypatch.setattr(members, "resolve", resolve)
    with ExitStack() as stack:
        port = free_port()
        pods = {at: stack.enter_context(FakeReplica("qwen", TEXT, at, port)) for at in addresses}
        client = stack.enter_context(
            in_thread("qwen", upstream=[f"http://localhost:{port}"], **QUICK)
        )
        die_in_turn(list(pods.values()), 20, 40)
        assert [client.try_chat(seed=POISON).status_code for _ in range(2)] == [503, 422]
        new = stack.enter_context(FakeReplica("qwen", TEXT, "127.0.0.5", port))
        new.dies_after = 99
        addresses[:] = [*(at for at, pod in pods.items() if not pod.is_dead), "127.0.0.5"]
        wait_for(lambda: client.try_chat(seed=POISON).status_code == 200)
        assert (len(new.requests), dead(pods.values())) == (1, 2)


def test_replicas_that_had_left_their_name_are_not_held_against_a_request(monkeypatch):
    addresses = [f"127.0.0.{number}" for number in (2, 3, 4, 5)]

    async def resolve(url):
        return list(addresses)

    monkeypatch.setattr(members, "resolve", resolve)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        port = free_port()
        pods = {at: stack.enter_context(FakeReplica("qwen", TEXT, at, port)) for at in addresses}
        for pod in pods.values():
            pod.script, pod.delay = [*range(1000, 1900), pod.script[-1]], 0.02
        upstream = [f"http://localhost:{port}"]
        client = stack.enter_context(in_thread("qwen", upstream=upstream, **QUICK))
        stream = threads.submit(client.chunks, return_token_ids=True)
        for _ in range(3):
            (at,) = wait_for(lambda: [at for at in addresses if pods[at].requests])
            addresses.remove(at)
            time.sleep(0.5)
            pods[at].stop()
        last = pods[addresses[0]]
        last.delay = 0
        assert joined(stream.result())["choices"][0]["token_ids"] == last.script


def test_replicas_that_were_down_already_are_not_held_against_a_request():
    with ExitStack() as going, FakeReplica("qwen", TEXT) as staying:
        gone = [going.enter_context(FakeReplica("qwen", TEXT)).url for _ in range(4)]
        with in_thread("qwen", upstream=[*gone, staying.url], health_interval=60) as client:
            going.close()
            time.sleep(0.1)
            assert {content(client.chat(messages=[user(str(n))])) for n in range(5)} == {TEXT}


@pytest.mark.parametrize("count", [1, 4])
def test_an_error_from_a_healthy_replica_is_the_requests_own(count):
    with fleet(count) as (client, replicas):
        for replica in replicas:
            replica.fails_on = 7
        for _ in range(3):
            response = client.try_chat(seed=7)
            assert (response.status_code, response.json()["error"]["code"]) == (
                500,
                "generation_failed",
            )
        assert sum(len(replica.requests) for replica in replicas) == 3 * min(count, 2)
        assert all(is_in_rotation(client, replica) for replica in replicas)


def test_a_long_prefill_is_waited_for():
    with fleet(2) as (client, replicas), ThreadPoolExecutor() as threads:
        for replica in replicas:
            replica.fault = "prefill"
        reply = threads.submit(client.chat)
        time.sleep(3 * QUICK["health_timeout"])
        assert all(is_in_rotation(client, replica) for replica in replicas)
        for replica in replicas:
            replica.fault = None
        assert content(reply.result()) == TEXT
        assert sum(len(replica.requests) for replica in replicas) == 1


def test_a_replica_that_is_always_at_work_and_never_yields_is_given_up():
    with fleet(1, busy_timeout=0.5) as (client, (replica,)):
        replica.fault = "prefill"
        assert client.try_chat().status_code == 503


def test_a_full_replica_stays_in_rotation_and_the_request_goes_elsewhere_or_gets_a_429():
    with fleet(4) as (client, replicas):
        for replica in replicas[1:]:
            replica.fault = "full"
        assert {content(client.chat(messages=[user(str(n))])) for n in range(8)} == {TEXT}
        replicas[0].fault = "full"
        time.sleep(1)
        response = client.try_chat()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert client.status("/health") == 200
        assert all(is_in_rotation(client, replica) for replica in replicas)


def test_a_stream_that_loses_its_replica_waits_for_room_on_a_full_one():
    with fleet(2) as (client, (lost, full)), ThreadPoolExecutor() as threads:
        lost.fault, lost.fault_after, full.fault = "reset", 3, "full"
        stream = threads.submit(client.chunks)
        wait_for(lambda: len(full.requests) > 2)
        full.fault = None
        assert joined(stream.result())["choices"][0]["content"] == TEXT


@pytest.mark.parametrize("modes", [["keep"], ["abort"], ["keep", "loading"]], ids=" then ".join)
@pytest.mark.slow
def test_streams_and_new_requests_wait_out_a_pause(modes):
    with fleet(1) as (client, (replica,)), ThreadPoolExecutor() as threads:
        replica.delay = 0.05
        running = threads.submit(client.chunks)
        wait_for(lambda: replica.requests)
        time.sleep(0.15)
        for mode in modes:
            replica.pause = mode
            new = threads.submit(client.chunks)
            time.sleep(2.5 * QUICK["health_timeout"])
        assert (client.status("/health"), running.done(), new.done()) == (200, False, False)
        replica.pause = None
        assert [joined(s.result())["choices"][0]["content"] for s in (running, new)] == [TEXT] * 2


def test_new_requests_avoid_a_paused_replica():
    with fleet(2) as (client, (paused, _)):
        paused.pause = "keep"
        time.sleep(1)
        assert {content(client.chat(messages=[user(str(n))])) for n in range(8)} == {TEXT}
        assert paused.requests == []


def test_a_replica_that_freezes_while_paused_is_lost_all_the_same():
    with fleet(1, busy_timeout=1) as (client, (replica,)):
        replica.pause = "keep"
        time.sleep(1)
        replica.pause = "loading"
        wait_for(lambda: client.status("/health") == 503)


def test_a_replica_with_another_model_is_kept_out_and_the_log_says_why(caplog):
    caplog.set_level(logging.INFO, "tokenway")
    with fleet(3, ["org/other", "/models/qwen", "org/other"]) as (client, (one, right, two)):
        for number in range(12):
            client.chat(messages=[user(str(number))])
        assert [len(replica.requests) for replica in (one, right, two)] == [0, 12, 0]
        assert f"replica {one.url}: The replica serves another model: 'org/other'" in caplog.text
        right.is_dead = True
        wait_for(lambda: client.status("/health") == 503)


@pytest.mark.parametrize(
    ("model", "roots", "named", "admitted"),
    [
        ("Qwen/Qwen3-8B", ["Qwen/Qwen3-0.6B"], [], []),
        ("Qwen/Qwen3-8B", ["Qwen/Qwen3-8B-FP8"], [], [0]),
        ("Qwen/Qwen3-8B", ["Qwen/Qwen3-8B-Base"], ["Qwen/Qwen3-8B-Base"], [0]),
        ("Qwen/Qwen3-8B", ["Qwen/Qwen3-8B-Base", "/data/qwen3-8b/"], [], [1]),
        ("Qwen/Qwen3-8B", ["/c/models--Qwen--Qwen3-8B/snapshots/1f", "Qwen/Qwen3-8B"], [], [0, 1]),
        ("/tokenizer", ["/runs/a", "/runs/b", "/other/b"], [], [1, 2]),
        ("/tokenizer", ["/runs/a", "/runs/b", "/runs/c"], ["/runs/a", "/runs/c"], [0, 2]),
    ],
)
def test_which_model_the_replicas_are_to_serve(model, roots, named, admitted):
    choice = ModelChoice(PipelineSettings(model=model, upstream_model=named))
    choice.update(served := [Served("alias", root) for root in roots])
    assert [place for place, one in enumerate(served) if not choice.objection(one)] == admitted


def objection(model, root, id="alias", served_name="alias"):
    choice = ModelChoice(PipelineSettings(model=model, served_model_name=[served_name]))
    choice.update([served := Served(id, root)])
    return choice.objection(served)


@pytest.mark.parametrize(
    "names",
    [
        "Qwen3-8B Qwen3-8B-Base",
        "Qwen3-8B Qwen3-8B-Base-FP8",
        "Qwen3-8B-FP8 Qwen3-14B-FP8",
        "Qwen3-8B Qwen3-VL-8B",
        "Qwen3-1.7B Qwen3-17B",
        "Qwen3-4B-Instruct-2507 Qwen3-4B-Thinking-2507",
        "Qwen3-30B-A3B Qwen3-30B-A3B-Instruct-2507",
        "Qwen2.5-7B DeepSeek-R1-Distill-Qwen-7B",
        "Qwen3-32B QwQ-32B",
        "Llama-3.1-70B-Instruct Llama-3.3-70B-Instruct",
        "Mistral-7B-Instruct-v0.2 Mistral-7B-Instruct-v0.3",
        "gemma-3-4b-it gemma-3-4b-pt",
        "DeepSeek-V3 DeepSeek-V3-0324",
        "DeepSeek-V3 DeepSeek-V3.2",
        "GLM-4.5 GLM-4.5-Air",
        "phi-4 phi-4-reasoning",
    ],
)
def test_a_relative_is_kept_out_under_any_served_name(names):
    places = ("org/{}", "/data/{}/", "/c/models--org--{}/snapshots/1f")
    for ours, theirs in permutations(names.split()):
        for here, there, id in product(places, places, ("alias", "theirs")):
            assert "--upstream-model" in objection(here.format(ours), there.format(theirs), id)


@pytest.mark.parametrize(
    ("model", "root", "id"),
    [
        ("Qwen/Qwen3-8B", "RedHatAI/Qwen3-8B-quantized.w4a16", "theirs"),
        ("Qwen/Qwen3-8B", "RedHatAI/Qwen3-8B-FP8-dynamic", "theirs"),
        ("Qwen/Qwen3-8B", "unsloth/Qwen3-8B-unsloth-bnb-4bit", "theirs"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-GGUF:Q4_K_M", "theirs"),
        ("Qwen/Qwen3-8B", "/data/Qwen3-8B-Q8_0.gguf", "theirs"),
        ("Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B", "theirs"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B-GPTQ-Int4", "theirs"),
        ("Qwen/Qwen2.5-7B", "/cache/Qwen/Qwen2___5-7B", "theirs"),
        ("Qwen/Qwen3-8B", "/data/Qwen_Qwen3-8B", "theirs"),
        ("deepseek-ai/DeepSeek-V3", "/data/deepseek-ai--DeepSeek-V3", "theirs"),
        ("meta-llama/Llama-3.1-8B", "RedHatAI/Meta-Llama-3.1-8B-FP8", "theirs"),
        ("meta-llama/Llama-3.1-8B", "/data/llama3_1-8b-hf", "theirs"),
        ("meta-llama/Llama-3.3-70B-Instruct", "/data/llama-70b", "theirs"),
        ("/c/models--Qwen--Qwen3-8B/snapshots/1f", "Qwen/Qwen3-8B", "theirs"),
        ("Qwen/Qwen3-8B", "/data/qwen3", "theirs"),
        ("Qwen/Qwen3-8B", "/mnt/models", "qwen-prod"),
        ("Qwen/Qwen3-8B", "models/current", "theirs"),
        ("Qwen/Qwen3-8B", "s3://weights/Qwen3-8B/", "theirs"),
        ("Qwen/Qwen3-8B", "/runs/7/checkpoint-500", "alias"),
        ("Qwen/Qwen3-8B", "alias", "alias"),
        ("Qwen/Qwen3-4B-Instruct-2507", "/data/qwen3-4b", "Qwen/Qwen3-4B-Instruct-2507"),
        ("/tokenizer", "Qwen/Qwen3-8B", "theirs"),
    ],
)
def test_copies_quantisations_and_folders_that_name_no_model_are_admitted(model, root, id):
    assert objection(model, root, id) is None


def test_a_served_hub_name_or_the_folder_above_tells_where_the_last_part_does_not():
    ours, base = "Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base"
    assert f"(as {base!r})" in objection(ours, "/mnt/models", base)
    assert objection("/mnt/models", base, served_name=ours)
    assert objection(ours, base, ours)
    assert objection(ours, "/data/Qwen3-8B-Base/main")


@pytest.mark.parametrize("id", [-1, None, 1.5, "7", True, "one too high"])
@pytest.mark.slow
def test_a_replica_that_sends_impossible_ids_is_kept_out(caplog, id):
    with fleet(2) as (client, (bad, _)):
        size = models.model("qwen").vocabulary_size
        bad.fault, bad.fault_after = [size if id == "one too high" else id], 2  # Probes pass.
        for number in range(12):
            chunks = events_of(client.try_chat(messages=[user(str(number))], stream=True))
            assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == TEXT
        time.sleep(0.8)
        assert (len(bad.requests), is_in_rotation(client, bad)) == (1, False)
        assert f"replica {bad.url}: A replica sent token ids that the model" in caplog.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"stop_token_ids": list(range(100, 300))}, "stop_token_ids"),
        (
            {"stop_token_ids": list(range(100, 228)), "ignore_eos": True, "min_tokens": 1},
            "stop_token_ids",
        ),
    ],
)
def test_what_would_kill_vllms_sampler_is_never_sent(fields, param):
    with fleet(1) as (client, (replica,)):
        response = client.try_chat(stream=True, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert replica.requests == []


def listed(client):
    return [card["id"] for card in client.http.get("/v1/models").json()["data"]]


def test_an_adapter_is_served_by_the_replicas_that_list_it_for_as_long_as_they_do():
    with fleet(3) as (client, (holder, *others)):
        assert client.try_chat(model="sql").status_code == 404
        holder.adapters = ["sql"]
        wait_for(lambda: listed(client) == [NAME, "sql"])
        for turn in range(8):
            assert client.chat(model="sql", messages=[user(f"{turn}")])["model"] == "sql"
        assert [body["model"] for body in holder.requests] == ["sql"] * 8
        assert not any(other.requests for other in others)
        holder.is_dead = True
        assert (client.try_chat(model="sql").status_code, client.status("/health")) == (503, 200)
        holder.is_dead, holder.adapters = False, []
        wait_for(lambda: client.try_chat(model="sql").status_code == 404)


def test_a_replica_that_is_never_idle_is_asked_for_its_adapters_too():
    with fleet(1) as (client, (replica,)):
        replica.script, replica.delay = replica.script[:1] * 1900, 0.01
        body = {"messages": [user("Hi")], "stream": True}
        with client.http.stream("POST", "/v1/chat/completions", json=body):
            replica.adapters = ["sql"]
            wait_for(lambda: "sql" in listed(client))


def test_embeddings_move_to_another_replica_and_one_input_kills_two_at_most():
    with fleet(5, runner="pooling") as (client, replicas):
        replicas[0].fault = "reset"
        for _ in range(25):
            reply = client.ok("/v1/embeddings", input=[[5], [5, 6, 7]])
            assert [item["embedding"] for item in reply["data"]] == [[1, 1], [3, 1]]
        statuses = [client.post("/v1/embeddings", input=[POISON]).status_code for _ in range(4)]
        assert (statuses, dead(replicas)) == ([503, 422, 422, 422], 2)


def test_a_replica_decides_on_dimensions_since_only_it_knows_its_overrides():
    with fleet(1, runner="pooling") as (client, (replica,)):

        def embed(dimensions):
            return client.post("/v1/embeddings", input=[5, 6, 7], dimensions=dimensions)

        error = embed(1).json()["error"]
        assert (error["param"], "--hf-overrides" in error["message"]) == ("dimensions", True)
        assert embed(2).json()["data"][0]["embedding"] == [3, 1]
        replica.is_matryoshka = True
        assert embed(1).json()["data"][0]["embedding"] == [3]
