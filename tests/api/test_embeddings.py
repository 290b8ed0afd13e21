"""What the two routes take and refuse. tests/engines/test_pooling.py has their numbers."""

import pytest

from tests.support import models

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
POOLING = {"runner": "pooling", "max_model_len": 50, "max_inputs": 4}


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


def test_a_strict_model_refuses_to_cut_unasked(gateway):
    client = gateway("qwen", strict=True, **POOLING)
    response = client.post(EMBED, input="word " * 60)
    assert (response.status_code, "truncate_prompt_tokens" in response.text) == (400, True)
    assert client.ok(EMBED, input="word " * 60, truncate_prompt_tokens=50)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_documents_may_be_wrapped_and_left_out_of_the_reply(gateway, path):
    body = {"query": "a", "documents": ["b", {"text": "a"}], "return_documents": False, "top_n": 1}
    (best,) = gateway("qwen", **POOLING).ok(path, **body)["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(1)}
