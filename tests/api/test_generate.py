"""vLLM's token route."""

import json

import pytest

from tests.support import models
from tests.support.gateway import NAME, events_of, run_batch

PATH = "/inference/v1/generate"
ADJUSTED = "x-tokenway-adjusted"
IDS = [5, 6, 7]
TEXT = "One, two. Three, four."


def post(client, params=None, **body):
    return client.post(PATH, **{"token_ids": IDS, "sampling_params": params or {}, **body})


def generate(client, params=None, **body):
    response = post(client, params, **body)
    assert (response.status_code, response.headers.get(ADJUSTED)) == (200, None), response.text
    return response.json()


def test_the_engine_gets_the_ids_as_they_are_and_the_reply_has_every_sampled_one(gateway):
    client = gateway("llama", TEXT)
    reply = generate(client, request_id="r1", return_token_ids=True)
    (choice,), eos = reply["choices"], client.engine.model_format.files.special_id("eos_token")
    assert list(client.engine.requests[-1].prompt) == reply["prompt_token_ids"] == IDS
    assert choice["token_ids"] == [*models.encode("llama", TEXT), eos]
    assert (choice["finish_reason"], choice["stop_reason"], choice["logprobs"]) == (
        "stop",
        None,
        None,
    )
    assert (reply["request_id"], reply["model"]) == ("generate-tokens-r1", NAME)
    assert reply["usage"]["total_tokens"] == len(IDS) + len(choice["token_ids"])


def test_an_omitted_value_is_vllms_and_not_the_models(gateway):
    own = {"temperature": 0.3, "top_k": 20, "top_p": 0.8, "max_new_tokens": 40}
    client = gateway("qwen", override_generation_config=own)
    generate(client, {"temperature": None, "seed": -1, "output_kind": 2})
    sampling = client.engine.requests[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 0, 1)
    assert (sampling.max_tokens, sampling.seed) == (40, None)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1},
        {"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"9": 2}, "seed": 4},
        {"min_tokens": 2, "ignore_eos": True, "stop_token_ids": [9], "n": 2},
        {"allowed_token_ids": [8, 9], "bad_words": ["fog"], "routed_experts_prompt_start": 2},
        {"structured_outputs": {"regex": "O.*"}, "logprobs": 2, "prompt_logprobs": 1},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_parameter_asks_of_the_engine_what_it_does_on_completions(gateway, params):
    def asked():
        request = client.engine.requests[-1]
        return request.sampling, repr(request.grammar), request.cache_salt, request.priority

    client, outer = gateway("qwen", TEXT), {"cache_salt": "v3", "priority": 2}
    params = {"max_tokens": 4, "temperature": 1, "top_p": 1} | params
    client.ok("/v1/completions", prompt=IDS, **params, **outer)
    expected = asked()
    generate(client, params, **outer)
    assert asked() == expected
    generate(client, **params, **outer)
    assert asked() == expected


def test_logprobs_name_ids_with_the_sampled_one_first(gateway):
    client = gateway("qwen", TEXT)
    reply = generate(client, {"logprobs": 2, "prompt_logprobs": 0, "max_tokens": 1})
    (id,), (entry,) = reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["content"]
    own = {"token_id": id, "logprob": -id / 1000, "rank": 1}
    other = {"token_id": id + 1, "logprob": -id / 1000 - 1, "rank": 2}
    assert entry == own | {"token": f"token_id:{id}", "top_logprobs": [own, other]}
    assert [row and list(row) for row in reply["prompt_logprobs"]] == [None, ["6"], ["7"]]


@pytest.mark.parametrize("mode", ["tokens", "text"])
def test_a_stream_adds_up_to_the_buffered_reply(gateway, mode):
    params = {"n": 2, "stop": ["Three"], "logprobs": 1, "prompt_logprobs": 0}
    client, body = gateway("qwen", TEXT), {"output_mode": mode, "return_token_ids": True}
    reply = generate(client, params, **body)
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = post(client, params, **body, stream=True, stream_options=options)
    *chunks, last = events_of(response)
    assert response.text.endswith("data: [DONE]\n\n")
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    for name in ("prompt_token_ids", "prompt_logprobs"):
        assert [chunk[name] for chunk in chunks if name in chunk] == [reply[name]]
    for whole in reply["choices"]:
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        entries = [chunk["choices"][0] for chunk in own]
        joined = {
            "token_ids": [id for entry in entries for id in entry["token_ids"]],
            "logprobs": {"content": [e for entry in entries for e in entry["logprobs"]["content"]]},
            **({"text": "".join(entry["text"] for entry in entries)} if mode == "text" else {}),
        }
        assert entries[-1] | joined == whole
        assert (whole["stop_reason"], whole.get("text", "One, two. ")) == ("Three", "One, two. ")
        assert own[-1]["usage"]["completion_tokens"] == len(whole["token_ids"])


@pytest.mark.parametrize(
    ("param", "params", "body"),
    [
        ("token_ids", {}, {"token_ids": []}),
        ("token_ids[1]", {}, {"token_ids": [1, -1]}),
        ("token_ids", {}, {"token_ids": [10**7]}),
        ("token_ids", {}, {"token_ids": [5] * 99}),
        ("sampling_params", {}, {"sampling_params": 5}),
        ("sampling_params.temperature", {"temperature": 3}, {}),
        ("sampling_params.max_tokens", {"max_tokens": 0}, {}),
        ("sampling_params.n", {"n": 999}, {}),
        ("sampling_params.logprobs", {"logprobs": 21}, {}),
        ("sampling_params.stop_token_ids", {"stop_token_ids": [10**7]}, {}),
        ("sampling_params.bad_words", {"bad_words": ["a"] * 9999}, {}),
        ("sampling_params.routed_experts_prompt_start", {"routed_experts_prompt_start": -1}, {}),
        ("sampling_params.routed_experts_prompt_start", {"routed_experts_prompt_start": 4}, {}),
        ("sampling_params.logprob_token_ids", {"logprob_token_ids": [5]}, {}),
        ("sampling_params.extra_args", {"extra_args": {"a": 1}}, {}),
        ("features", {}, {"features": {"mm_hashes": {"image": ["a"]}}}),
        ("content_parts", {}, {"content_parts": [{"type": "image_url", "url": "data:,"}]}),
        ("output_mode", {}, {"output_mode": "derender"}),
        ("reasoning_ended", {"structured_outputs": {"regex": "a"}}, {"reasoning_ended": False}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gateway, param, params, body):
    client = gateway("qwen", max_model_len=64, truncation="auto")
    response = post(client, params, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert client.engine.requests == []


@pytest.mark.parametrize(
    "params", [{"max_tokens": 99}, {"repetition_detection": {"min_count": 2}}], ids=str
)
def test_an_adjustment_has_the_parameters_own_name(gateway, params):
    response = post(gateway("qwen", max_model_len=64, truncation="auto"), params)
    assert response.headers[ADJUSTED] == f"sampling_params.{next(iter(params))}"


def test_calls_that_extend_each_other_in_a_session_are_one_trajectory(gateway):
    client, ids = gateway("qwen", TEXT, record="sessions"), IDS
    for _ in range(2):
        reply = client.ok(f"/sessions/own-ids{PATH}", token_ids=[*ids, 9])
        ids = [*ids, 9, *reply["choices"][0]["token_ids"]]
    (trajectory,) = client.http.get("/sessions/own-ids/trajectories").json()["data"]
    assert trajectory["token_ids"] == ids


def test_a_batch_file_may_hold_it(gateway, tmp_path):
    client, source, target = gateway("qwen", TEXT), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "1", "url": PATH, "body": {"token_ids": IDS}}))
    run_batch(client.engine, source, target)
    assert (
        json.loads(target.read_text())["response"]["body"]["choices"] == generate(client)["choices"]
    )


def test_the_description_has_the_parameters_where_vllm_has_them(gateway):
    schemas = gateway("qwen").http.get("/openapi.json").json()["components"]["schemas"]
    fields = schemas["GenerateBody"]["properties"]
    assert ("top_k" in fields, "top_k" in fields["sampling_params"]["properties"]) == (False, True)
