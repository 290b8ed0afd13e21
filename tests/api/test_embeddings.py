"""What the two routes take and refuse. tests/engines/test_pooling.py has their numbers."""

from unittest import mock

import numpy as np
import pytest

from tests.support import models

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
POOLING = {"runner": "pooling", "max_model_len": 50, "max_inputs": 4}
LONG = "word " * 60


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBED, {"input": []}, "input", "empty"),
        (EMBED, {"input": ["a", ""]}, "input", "empty"),
        (EMBED, {"input": [[1], []]}, "input", "empty"),
        (EMBED, {"input": [10**7]}, "input", "id"),
        (EMBED, {"input": ["a"] * 5}, "input", "--max-inputs"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions", "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "embed_dtype"),
        (EMBED, {"input": "a", "output_dimension": 4}, "output_dimension", "`dimensions`"),
        (EMBED, {"input": "a", "prompt_name": "query"}, "prompt_name", "before each text"),
        (EMBED, {"input": "a", "truncation": "middle"}, "truncation", "auto"),
        (RERANK, {"query": "a", "documents": []}, "documents", "empty"),
        (RERANK, {"query": "a", "documents": ["a"] * 5}, "documents", "--max-inputs"),
        (RERANK, {"documents": ["a"]}, "query", "query"),
    ],
)
def test_bad_input_is_named_and_reaches_no_engine(gateway, path, body, param, words):
    client = gateway("qwen", **POOLING)
    response = client.post(path, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], client.engine.requests) == (400, param, [])
    assert words in error["message"]


def test_a_model_on_the_wrong_route_is_told_the_right_one(gateway):
    assert EMBED in gateway("qwen", **POOLING).try_chat().json()["error"]["message"]
    response = gateway("qwen").post(EMBED, input="a")
    assert (response.status_code, "/v1/chat/completions" in response.text) == (400, True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_on_the_side_that_is_asked_for(gateway, side):
    client, text = gateway("qwen", **POOLING), " ".join(f"word{n}" for n in range(50_000))
    client.ok(EMBED, input=text, truncate_prompt_tokens=-1, truncation_side=side)
    ids = models.encode("qwen", text)
    (input,) = client.engine.requests[0].inputs
    assert input.ids.tolist() == (ids[-50:] if side == "left" else ids[:50])


TOO_LONG = [
    (EMBED, {"input": LONG}, "input", "`input[0]`"),
    (EMBED, {"input": ["a", LONG]}, "input", "`input[1]`"),
    (EMBED, {"input": [7] * 51}, "input", "`input[0]`"),
    (EMBED, {"input": LONG, "truncate_prompt_tokens": 8192}, "input", "`input[0]`"),
    (RERANK, {"query": LONG, "documents": ["a"]}, "query", "`query`"),
    (RERANK, {"query": "a", "documents": ["a", LONG]}, "documents", "`documents[1]`"),
    (RERANK, {"query": "a", "documents": LONG, "max_tokens_per_doc": 55}, "documents", "[0]"),
]


@pytest.mark.parametrize(("path", "body", "param", "words"), TOO_LONG)
def test_nothing_is_cut_unasked(gateway, path, body, param, words):
    client = gateway("qwen", **POOLING)
    response = client.post(path, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], client.engine.requests) == (400, param, [])
    assert error["code"] == "context_length_exceeded"
    assert words in error["message"] and "truncate_prompt_tokens" in error["message"]


@pytest.mark.parametrize(("path", "body", "param", "_"), TOO_LONG)
def test_the_request_may_ask_for_the_cut(gateway, path, body, param, _):
    client = gateway("qwen", **POOLING)
    for asking in ({"truncate_prompt_tokens": -1}, {"truncation": "auto"}, {"truncation": True}):
        response = client.post(path, **body | asking)
        assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)
        assert max(len(input.ids) for input in client.engine.requests[-1].inputs) == 50


@pytest.mark.parametrize(("path", "body", "param", "_"), TOO_LONG)
def test_the_operator_may_ask_for_the_cut_unless_the_request_forbids_it(
    gateway, path, body, param, _
):
    client = gateway("qwen", truncation="auto", **POOLING)
    response = client.post(path, **body)
    assert (response.status_code, response.headers["x-tokenway-adjusted"]) == (200, param)
    assert client.post(path, **body, truncation="disabled").status_code == 400
    assert gateway("qwen", truncation="auto", strict=True, **POOLING).ok(path, **body)


def test_what_just_fits_is_embedded_whole_under_any_limit_that_allows_it(gateway):
    client = gateway("qwen", **POOLING)
    for fields in ({}, {"truncate_prompt_tokens": 8192}):
        response = client.post(EMBED, input=[7] * 50, **fields)
        assert response.json()["usage"]["prompt_tokens"] == 50
        assert "x-tokenway-adjusted" not in response.headers


@pytest.mark.parametrize(
    ("overrides", "served"),
    [
        ([], {8}),
        (["--hf-overrides", '{"is_matryoshka": false}'], {8}),
        (["--hf-overrides", '{"is_matryoshka": true}'], {2, 3, 8}),
        (['--hf_overrides={"matryoshka_dimensions": [2, 4]}'], {2, 8}),
        (["--hf-overrides.matryoshka_dimensions+", "3,4"], {3, 8}),
    ],
)
def test_only_a_model_that_was_trained_for_it_gives_shorter_vectors(gateway, overrides, served):
    client = gateway("qwen", **POOLING)
    with mock.patch.dict(client.engine.settings.__dict__, engine_args=overrides):
        replies = {size: client.post(EMBED, input="a", dimensions=size) for size in (2, 3, 8, 9)}
    whole = np.array(replies[8].json()["data"][0]["embedding"])
    for size, reply in replies.items():
        if size in served:
            expected = whole[:size] / np.linalg.norm(whole[:size])
            assert reply.json()["data"][0]["embedding"] == pytest.approx(expected, abs=1e-6)
        else:
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "dimensions")


def test_a_models_own_config_may_list_its_dimensions(gateway):
    client = gateway("qwen", **POOLING)
    with mock.patch.dict(client.engine.model_format.files.config, matryoshka_dimensions=[4]):
        assert len(client.ok(EMBED, input="a", dimensions=4)["data"][0]["embedding"]) == 4
        assert "[4]" in client.post(EMBED, input="a", dimensions=5).json()["error"]["message"]


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_documents_may_be_wrapped_and_left_out_of_the_reply(gateway, path):
    body = {"query": "a", "documents": ["b", {"text": "a"}], "return_documents": False, "top_n": 1}
    (best,) = gateway("qwen", **POOLING).ok(path, **body)["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(1)}
