"""SmolLM2's real weights give one result in process, through a replica and on transformers."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.gateway import NAME, serve
from tests.support.replies import joined
from tests.support.requests import schema_format, user
from tests.support.sessions import check_recorded_logprobs
from tests.support.vllm import Weights, gateway_with_vllm, vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.weights, pytest.mark.timeout(600)]

GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 3, "return_token_ids": True}
RECORD = ["--record", "sessions", "--engine-control"]
CAPITAL = {"messages": [user("What is the capital of France?")], "max_tokens": 16}


@pytest.fixture(scope="module")
def clients():
    with ExitStack() as running:
        weights = Weights("float32")
        in_process = running.enter_context(gateway_with_vllm(models.SMOL, weights, *RECORD))
        if weights.is_on_gpu:
            in_process.wait()
        replica = running.enter_context(
            vllm_server(
                models.SMOL,
                Weights("float32"),
                rust=True,
                environment={"VLLM_SERVER_DEV_MODE": "1"},
            )
        )
        remote = running.enter_context(
            serve(models.SMOL, "--upstream", replica.client.url, *RECORD)
        )
        local = running.enter_context(
            serve(models.SMOL, "--engine", "transformers", "--device", "cpu", "--engine-control")
        )
        replica.wait()
        yield [gateway.wait().client for gateway in (local, in_process, remote)]


def logprobs(choice):
    entries = choice["logprobs"]["content"]
    return [each["logprob"] for entry in entries for each in (entry, *entry["top_logprobs"])]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"messages": [user("Tell me about rivers. " * 60)]},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.8, "presence_penalty": 0.5},
        {"min_tokens": 14},
        {"logit_bias": {"7042": -100}},
        {"stop_token_ids": [314]},
        {"bad_words": ["Paris", "capital of"]},
        {"allowed_token_ids": [2, 314, 7042]},
    ],
    ids=["plain", "long", "penalties", "min_tokens", "logit_bias", "stop id", "bad", "allowed"],
)
def test_the_three_engines_give_the_same_tokens_and_logprobs(clients, fields):
    request = CAPITAL | GREEDY | fields
    expected = clients[0].chat(**request)["choices"][0]
    plain = clients[0].chat(**CAPITAL | GREEDY)["choices"][0]
    assert "Paris" in plain["message"]["content"]
    assert (expected["token_ids"] == plain["token_ids"]) == (not fields)
    for client in clients[1:]:
        for choice in (
            client.chat(**request)["choices"][0],
            joined(client.chunks(**request))["choices"][0],
        ):
            assert choice["token_ids"] == expected["token_ids"]
            assert choice["finish_reason"] == expected["finish_reason"]
            assert logprobs(choice) == pytest.approx(logprobs(expected), abs=1e-3)


def test_they_score_a_prompt_alike(clients):
    request = {
        "prompt": "The river rose in the night.",
        "echo": True,
        "logprobs": 2,
        "max_tokens": 0,
    }
    expected, *others = (
        client.ok("/v1/completions", **request)["choices"][0]["logprobs"]["token_logprobs"][1:]
        for client in clients
    )
    assert others == [pytest.approx(expected, abs=1e-3)] * 2


def test_they_give_the_same_prompt_logprobs_and_ranks(clients):
    expected, *others = (
        client.chat(**CAPITAL | {"max_tokens": 1}, prompt_logprobs=1)["prompt_logprobs"]
        for client in clients
    )
    assert max(entry["rank"] for row in expected[1:] for entry in row.values()) > 20
    for rows in others:
        for row, wanted in zip(rows[1:], expected[1:], strict=True):
            assert row.keys() == wanted.keys()
            for id, entry in wanted.items():
                assert row[id]["logprob"] == pytest.approx(entry["logprob"], abs=1e-3)
                assert row[id]["rank"] == pytest.approx(entry["rank"], rel=0.01)


@pytest.mark.parametrize(
    "wanted",
    [
        {"choice": ["Berlin", "Paris"]},
        {"regex": "P[a-r]{3}s"},
        {"grammar": 'root ::= "Paris" | "(" root ")"'},
    ],
)
def test_structured_outputs_bind_a_real_model(clients, wanted):
    for client in clients:
        reply = client.chat(**CAPITAL, temperature=0, structured_outputs=wanted)
        assert reply["choices"][0]["message"]["content"] == "Paris"


def test_vllms_masks_make_the_model_follow_a_schema(clients):
    properties = {"city": {"enum": ["Berlin", "Paris"]}, "sure": {"type": "boolean"}}
    wanted = schema_format({"type": "object", "properties": properties, "required": [*properties]})
    for client in clients:
        reply = client.chat(**CAPITAL | {"max_tokens": 40, "temperature": 0}, **wanted)
        answer = json.loads(reply["choices"][0]["message"]["content"])
        assert (answer["city"], type(answer["sure"])) == ("Paris", bool)


def test_a_seed_repeats_a_sample_on_either_vllm_engine(clients):
    request = CAPITAL | {"temperature": 1.5, "top_k": 50, "return_token_ids": True}
    first, again, other = (
        client.chat(**request, seed=seed)["choices"][0]["token_ids"]
        for client, seed in ((clients[1], 1), (clients[2], 1), (clients[1], 2))
    )
    assert first == again != other


def test_a_recorded_conversation_exports_the_logprobs_of_a_forward_pass(clients, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(models.SMOL, dtype="float32")
    for client in clients[1:]:
        check_recorded_logprobs(client, network, tmp_path)


def test_each_token_of_a_stream_has_the_logprob_of_the_weights_that_sampled_it(clients, tmp_path):
    """It leaves other weights behind, so no comparison may follow it."""
    networks = {
        version: AutoModelForCausalLM.from_pretrained(models.SMOL, dtype="float32")
        for version in ("default", "new")
    }
    with torch.no_grad():
        networks["new"].model.layers[0].self_attn.k_proj.weight.mul_(0.5)
    networks["new"].save_pretrained(tmp_path)
    request = {"prompt": "The river", "max_tokens": 24, "min_tokens": 24, "logprobs": 0, "seed": 1}
    request |= {"stream": True, "return_token_ids": True}
    for client in clients:
        with client.http.stream("POST", "/v1/completions", json=request) as response:
            lines = (line for line in response.iter_lines() if line.startswith("data: {"))
            first = next(lines)
            client.ok("/pause?mode=keep&clear_cache=false")
            client.ok(f"/v1/models/{NAME}/weights", path=str(tmp_path), version="new")
            client.ok("/resume")
            chunks = [json.loads(line[6:])["choices"][0] for line in (first, *lines)]
        prompt, spans = chunks[0]["prompt_token_ids"], chunks[-1]["weight_versions"]
        ids = torch.tensor(prompt + [id for chunk in chunks for id in chunk["token_ids"]])
        found = [p for chunk in chunks for p in (chunk["logprobs"] or {}).get("token_logprobs", ())]
        assert [span["version"] for span in spans] == ["default", "new"]
        for span in spans:
            with torch.no_grad():
                scores = networks[span["version"]](ids[None]).logits[0, :-1].log_softmax(-1)
            expected = scores.gather(1, ids[1:, None])[len(prompt) - 1 :, 0].tolist()
            own = slice(span["start"], span["end"])
            assert found[own] == pytest.approx(expected[own], abs=1e-3)


def test_the_transformers_engine_takes_the_routes_that_it_has(clients):
    client = clients[0]
    assert client.http.get("/is_paused").json() == {"is_paused": False}
    assert client.ok("/reset_prefix_cache") == {"success": True}
    assert client.chat(**CAPITAL)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    client.ok("/update_weight_version", new_version="named")
    assert client.http.get("/weight_info").json() == {"weight_version": "named"}
    assert client.post("/pause?mode=never").json()["error"]["param"] == "mode"
    assert "nothing like vLLM's /sleep" in client.post("/sleep").json()["error"]["message"]
    with ThreadPoolExecutor() as threads:
        client.ok("/pause")
        reply = threads.submit(client.chat, **CAPITAL)
        assert not wait([reply], timeout=0.5).done
        client.ok("/resume")
        assert reply.result()["choices"]
