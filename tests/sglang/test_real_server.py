"""SGLang's real server, on SmolLM2's real weights, against a forward pass and the other engines.

One server serves all tests, since it takes a minute to start. The last ones change its weights.
"""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.gateway import NAME, in_thread, wait_for
from tests.support.replies import joined
from tests.support.requests import schema_format, user
from tests.support.sessions import check_recorded_logprobs
from tests.support.sglang import sglang_server
from tests.support.vllm import Weights, vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.sglang, pytest.mark.timeout(600)]

KEY = "upstream-key"
FLAGS = ["--api-key", KEY, "--admin-api-key", KEY, "--enable-lora", "--max-lora-rank", 8]
FLAGS += ["--lora-target-modules", "q_proj", "v_proj", "--lora-backend", "torch_native"]
GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 3, "return_token_ids": True}
CAPITAL = {"messages": [user("What is the capital of France?")], "max_tokens": 12}
STORY = {"prompt": "The river", "max_tokens": 24, "logprobs": 0, "return_token_ids": True}
ADJUSTED = "x-tokenway-adjusted"


@pytest.fixture(scope="module")
def replicas():
    with ExitStack() as running:
        original = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
        sglang = running.enter_context(sglang_server(models.SMOL, *FLAGS, environment=original))
        vllm = running.enter_context(vllm_server(models.SMOL, Weights("float32"), rust=True))
        yield sglang.wait("/ready"), vllm.wait()


def gateway_to(*servers, **options):
    urls = [server.client.url for server in servers]
    return in_thread(models.SMOL, upstream=urls, upstream_api_key=KEY, **options)


def ready(client):
    wait_for(lambda: client.status("/health") == 200, 60)
    return client


@pytest.fixture(scope="module")
def client(replicas):
    with gateway_to(replicas[0], engine_control=True, record="sessions") as client:
        yield ready(client)


@pytest.fixture(scope="module")
def on_vllm(replicas):
    with gateway_to(replicas[1]) as client:
        yield ready(client)


def load_network():
    return AutoModelForCausalLM.from_pretrained(models.SMOL, dtype="float32")


@pytest.fixture(scope="module")
def network():
    return load_network()


def scores_of(network, prompt, output):
    ids = torch.tensor([*prompt, *output])
    with torch.no_grad():
        scores = network(ids[None]).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, ids[1:, None])[len(prompt) - 1 :, 0].tolist()


def logprobs(choice):
    entries = choice["logprobs"]["content"]
    return [each["logprob"] for entry in entries for each in (entry, *entry["top_logprobs"])]


def stream_with(client, request, interruption):
    """The choice of each chunk of a completion, which is interrupted after its first token."""
    with client.http.stream("POST", "/v1/completions", json=request | {"stream": True}) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        first = next(lines)
        interruption()
        return [json.loads(line[6:])["choices"][0] for line in (first, *lines)]


def ids_of(chunks):
    return [id for chunk in chunks for id in chunk["token_ids"]]


def logprobs_of(chunks):
    return [p for chunk in chunks for p in (chunk["logprobs"] or {}).get("token_logprobs", ())]


@pytest.mark.parametrize("text", ["What is the capital of France?", "Say 🦜 and <|im_end|> " * 20])
def test_its_tokens_and_logprobs_are_those_of_vllm_and_a_forward_pass(
    client, on_vllm, network, text
):
    request = CAPITAL | GREEDY | {"messages": [user(text)]}
    expected = on_vllm.chat(**request)
    prompt, wanted = expected["prompt_token_ids"], expected["choices"][0]
    reply = client.chat(**request)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    for choice in (reply["choices"][0], joined(client.chunks(**request))["choices"][0]):
        assert choice["token_ids"] == wanted["token_ids"]
        assert choice["finish_reason"] == wanted["finish_reason"]
        assert logprobs(choice) == pytest.approx(logprobs(wanted), abs=1e-3)
        scores = scores_of(network, prompt, choice["token_ids"])
        assert logprobs(choice)[::4] == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 2, "presence_penalty": 2, "min_tokens": 12},
        {"logit_bias": {"7042": -100}},
        {"stop_token_ids": [314]},
        {"stop_token_ids": [314], "ignore_eos": True},
        {"bad_words": ["The", "is"]},
        {"allowed_token_ids": [2, 314, 7042]},
    ],
    ids=str,
)
def test_sampling_fields_give_the_tokens_that_they_give_on_vllm(client, on_vllm, fields):
    request = CAPITAL | {"temperature": 0, "return_token_ids": True}
    plain = on_vllm.chat(**request)["choices"][0]
    expected, found = (each.chat(**request | fields)["choices"][0] for each in (on_vllm, client))
    assert found["token_ids"] == expected["token_ids"] != plain["token_ids"]
    assert found["finish_reason"] == expected["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "adjusted"),
    [
        ({"seed": 1, "temperature": 0}, None),
        ({"seed": 1, "temperature": 1}, "seed"),
        ({"logprobs": True, "temperature": 0.5}, None),
        ({"logprobs": True, "logit_bias": {"5": 1}}, "logprobs"),
        ({"repetition_penalty": 1.5}, "repetition_penalty"),
    ],
    ids=str,
)
def test_what_it_does_otherwise_than_vllm_is_named(client, fields, adjusted):
    response = client.try_chat(max_tokens=1, **fields)
    assert (response.status_code, response.headers.get(ADJUSTED)) == (200, adjusted)


@pytest.mark.parametrize("fields", [{"repetition_penalty": 3}, {"bad_words": ["capital of"]}])
def test_what_it_cannot_do_goes_to_vllm_or_is_refused(client, replicas, fields):
    error = client.try_chat(**fields).json()["error"]
    assert [error["param"]] == [*fields] and "SGLang" in error["message"]
    with gateway_to(*replicas) as mixed:
        wait_for(lambda: mixed.metric("tokenway_replica_healthy") == 2, 60)
        for number in range(4):
            mixed.chat(messages=[user(f"Hi {number}")], max_tokens=1, **fields)


def test_it_scores_a_prompt_as_a_forward_pass_does(client, network):
    prompt = models.encode(models.SMOL, "The river rose in the night.")
    reply = client.ok("/v1/completions", prompt=prompt, echo=True, logprobs=2, max_tokens=0)
    found = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert found == pytest.approx(scores_of(network, prompt[:1], prompt[1:]), abs=1e-3)


def test_a_reply_may_fill_the_context_and_a_longer_prompt_is_told_so(client):
    context = client.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert 2000 < context <= 2048
    reply = client.ok("/v1/completions", prompt=[5] * (context - 1), max_tokens=None)
    assert reply["usage"]["total_tokens"] == context
    error = client.post("/v1/completions", prompt=[5] * context).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_grammars_bind_it(client):
    for wanted in ({"choice": ["Berlin", "Paris"]}, {"regex": "P[a-r]{3}s"}):
        reply = client.chat(**CAPITAL, temperature=0, structured_outputs=wanted)
        assert reply["choices"][0]["message"]["content"] == "Paris"
    properties = {"city": {"enum": ["Berlin", "Paris"]}, "sure": {"type": "boolean"}}
    wanted = schema_format({"type": "object", "properties": properties, "required": [*properties]})
    reply = client.chat(**CAPITAL | {"max_tokens": 40, "temperature": 0}, **wanted)
    answer = json.loads(reply["choices"][0]["message"]["content"])
    assert (answer["city"], type(answer["sure"])) == ("Paris", bool)


def test_a_budget_ends_a_thought_and_the_answer_follows(replicas, network):
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>"
    with gateway_to(replicas[0], chat_template=template, reasoning_parser="deepseek_r1") as client:
        reply = ready(client).chat(**CAPITAL | GREEDY, thinking_token_budget=3, ignore_eos=True)
    choice, closing = reply["choices"][0], "</think>"
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert closing in "".join(entry["token"] for entry in choice["logprobs"]["content"])
    scores = scores_of(network, reply["prompt_token_ids"], choice["token_ids"])
    assert choice["logprobs"]["content"][-1]["logprob"] == pytest.approx(scores[-1], abs=1e-3)


def test_each_key_has_a_cache_of_its_own(replicas):
    def cached(key):
        body = {"prompt": "The keys to a house " * 8, "max_tokens": 1}
        headers = {"Authorization": f"Bearer {key}"}
        usage = client.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with gateway_to(replicas[0], api_key=["one", "two"]) as client:
        ready(client)
        assert [cached(key) for key in ("one", "one", "two", "two")] == [False, True, False, True]


def test_a_recorded_conversation_exports_the_logprobs_of_a_forward_pass(client, network, tmp_path):
    check_recorded_logprobs(client, network, tmp_path)


def test_it_tells_sampling_masks_if_asked(replicas):
    request = {"token_ids": [5, 6], "sampling_params": {"top_k": 3, "max_tokens": 4, "top_p": 1}}
    with gateway_to(replicas[0], upstream_sampling_masks=True) as client:
        (choice,) = ready(client).ok("/inference/v1/generate", **request)["choices"]
    pairs = zip(choice["token_ids"], choice["sampling_mask"], strict=True)
    assert {(id in mask, len(mask)) for id, mask in pairs} == {(True, 3)}


def test_a_client_that_leaves_frees_the_replica(client):
    request = STORY | {"max_tokens": 1900, "ignore_eos": True, "stream": True}
    with client.http.stream("POST", "/v1/completions", json=request) as reply:
        next(reply.iter_lines())
        assert not client.ok("/reset_prefix_cache")["success"]
    wait_for(lambda: client.ok("/reset_prefix_cache")["success"], 15)


def test_an_adapter_is_loaded_used_and_unloaded(client, tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], lora_alpha=32, init_lora_weights=False
    )
    (tuned := peft.get_peft_model(load_network(), config).eval()).save_pretrained(tmp_path)
    loading = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert client.post("/v1/load_lora_adapter", **loading).status_code == 200
    reply, plain = (client.chat(**CAPITAL | GREEDY, model=name) for name in ("tuned", NAME))
    choice = reply["choices"][0]
    scores = scores_of(tuned, reply["prompt_token_ids"], choice["token_ids"])
    assert logprobs(choice)[::4] == pytest.approx(scores, abs=1e-3)
    assert logprobs(choice) != pytest.approx(logprobs(plain["choices"][0]), abs=1e-2)
    assert client.post("/v1/unload_lora_adapter", lora_name="tuned").status_code == 200
    assert client.try_chat(model="tuned").status_code == 404


@pytest.mark.parametrize(
    ("pause", "resume"),
    [
        ("/pause", "/resume"),
        ("/pause?mode=keep", "/resume"),
        ("/pause?mode=keep&clear_cache=false", "/resume"),
        ("/sleep?level=0", "/wake_up"),
    ],
)
def test_a_pause_holds_requests_and_cuts_none(client, pause, resume):
    request = STORY | {"temperature": 0, "max_tokens": 12}

    def pause_for_a_while():
        assert client.post(pause).status_code == 200
        assert client.http.get("/is_paused").json()["is_paused"]
        with ThreadPoolExecutor() as threads:
            held = threads.submit(client.chat, max_tokens=1)
            assert not wait([held], timeout=0.5).done
            assert client.post(resume).status_code == 200
        assert not client.http.get("/is_paused").json()["is_paused"]

    expected = client.ok("/v1/completions", **request)["choices"][0]["token_ids"]
    assert ids_of(stream_with(client, request, pause_for_a_while)) == expected


@pytest.mark.parametrize(
    ("route", "told"),
    [
        ("/pause?mode=wait", "keep"),
        ("/sleep?level=1", "--enable-weights-cpu-backup"),
        ("/sleep?level=2", "--enable-memory-saver"),
        ("/start_weight_update", "/v1/models/{name}/weights"),
    ],
)
def test_a_command_that_it_lacks_says_what_would_work(client, route, told):
    response = client.post(route)
    assert response.status_code == 400 and told in response.json()["error"]["message"]
    assert not client.http.get("/is_paused").json()["is_paused"]


def test_a_stream_goes_on_from_a_killed_vllm_replica(client, replicas, network):
    request = STORY | {"temperature": 0}
    expected = client.ok("/v1/completions", **request)["choices"][0]["token_ids"]

    def switch():
        client.ok("/resume")
        replicas[1].kill()

    client.ok("/pause?mode=keep")  # So that the stream starts on vLLM.
    with gateway_to(*replicas) as mixed:
        wait_for(lambda: mixed.metric("tokenway_replica_healthy") == 2, 60)
        chunks = stream_with(mixed, request, switch)
        assert mixed.metric("tokenway_failovers_total") >= 1
    assert ids_of(chunks) == expected
    scores = scores_of(network, chunks[0]["prompt_token_ids"], expected)
    assert logprobs_of(chunks) == pytest.approx(scores, abs=1e-3)


def test_each_token_has_the_logprob_of_the_weights_that_sampled_it(client, network, tmp_path):
    networks = {"default": network, "new": load_network()}
    with torch.no_grad():
        networks["new"].model.layers[0].self_attn.k_proj.weight.mul_(0.5)
    networks["new"].save_pretrained(tmp_path)

    def update():
        client.ok("/pause?mode=keep&clear_cache=false")
        client.ok(f"/v1/models/{NAME}/weights", path=str(tmp_path), version="new")
        client.ok("/resume")

    chunks = stream_with(client, STORY | {"ignore_eos": True}, update)
    spans = chunks[-1]["weight_versions"]
    assert [span["version"] for span in spans] == ["default", "new"]
    for span in spans:
        scores = scores_of(networks[span["version"]], chunks[0]["prompt_token_ids"], ids_of(chunks))
        own = slice(span["start"], span["end"])
        assert logprobs_of(chunks)[own] == pytest.approx(scores[own], abs=1e-3)
    assert client.http.get("/weight_info").json()["weight_version"] == "new"
    stopped = client.ok("/v1/completions", **STORY, temperature=0, stop=" ")["choices"][0]
    assert [span["version"] for span in stopped["weight_versions"]] == ["new"]
