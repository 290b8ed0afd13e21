"""A request gets as many alternatives as it asks for, or a refusal that names the limit."""

import pytest

from tests.support import models
from tests.support.gateway import events_of
from tests.support.requests import user
from tokenway.config.settings import PipelineSettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [user("Hi")], "max_tokens": 1}
RAW = {"prompt": "One two", "max_tokens": 1}


def of_first_token(reply):
    return reply["logprobs"]["content"][0]["top_logprobs"]


EACH_FIELD = pytest.mark.parametrize(
    ("path", "body", "field", "alternatives"),
    [
        (CHAT, ASK, "top_logprobs", lambda reply: of_first_token(reply["choices"][0])),
        (CHAT, ASK, "prompt_logprobs", lambda reply: reply["prompt_logprobs"][1]),
        ("/v1/messages", ASK, "top_logprobs", of_first_token),
        ("/v1/responses", ASK, "top_logprobs", of_first_token),
        (COMPLETIONS, RAW, "logprobs", lambda r: r["choices"][0]["logprobs"]["top_logprobs"][0]),
        (COMPLETIONS, RAW, "prompt_logprobs", lambda r: r["choices"][0]["prompt_logprobs"][1]),
    ],
)


@EACH_FIELD
@pytest.mark.parametrize(("options", "most"), [({}, 20), ({"max_logprobs": 100}, 100)])
def test_the_limit_is_exact(gateway, path, body, field, alternatives, options, most):
    client, body = gateway("qwen", **options), body | {"return_tokens_as_token_ids": True}
    assert len(alternatives(client.ok(path, **body, **{field: most}))) == most
    for route in (path, f"{path}/render"):
        for count in (most + 1, -1):
            refusal = client.post(route, **body, **{field: count})
            message = refusal.json()["error"]["message"]
            assert (refusal.status_code, message.split()[0]) == (400, f"`{field}`")
            assert "--max-logprobs" in message


def test_without_a_limit_minus_one_is_the_whole_vocabulary(gateway):
    client, size = gateway("qwen", max_logprobs=-1), models.model("qwen").vocabulary_size
    chunks = events_of(client.post(CHAT, **ASK, top_logprobs=-1, stream=True))
    (choice,) = (chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["logprobs"])
    assert len(of_first_token(choice)) == client.engine.requests[0].sampling.logprobs == size
    assert client.post(CHAT, **ASK, top_logprobs=size + 1).status_code == 400


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"engine_args": ["--max_logprobs=50"]}, 50),
        ({"engine_args": ["--max-logprobs", "-1"]}, -1),
        ({"engine_args": ["--max-logprobs", "50"], "max_logprobs": 20}, 20),
    ],
)
def test_the_flag_also_counts_among_the_engines(options, most):
    assert PipelineSettings(model="any", **options).most_logprobs == most
