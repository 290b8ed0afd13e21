import hashlib
import re

import anthropic
import openai
import pytest

from tests.support.deployment import new_key, usage_of
from tests.support.gateway import NAME
from tests.support.requests import user
from tokenway.config.sources import Sources
from tokenway.core.errors import SetupError

_CHAT = {"messages": [user("Hi")], "max_tokens": 5}
_RERANK = {"query": "Hi", "documents": ["Ho"]}
POSTS = {
    "/inference/v1/generate": ("private", {"token_ids": [5]}),
    "/v1/chat/completions": ("private", _CHAT),
    "/v1/chat/completions/render": ("private", _CHAT),
    "/v1/completions": ("private", {"prompt": "Hi"}),
    "/v1/responses": ("private", {"input": "Hi"}),
    "/v1/messages": ("private", _CHAT),
    "/v1/completions/render": ("private", {"prompt": "Hi"}),
    "/v1/responses/render": ("private", {"input": "Hi"}),
    "/v1/responses/input_tokens": ("private", {"input": "Hi"}),
    "/v1/responses/compact": ("private", {"input": "Hi"}),
    "/v1/responses/compact/render": ("private", {"input": "Hi"}),
    "/v1/messages/render": ("private", _CHAT),
    "/v1/messages/count_tokens": ("private", {"messages": [user("Hi")]}),
    "/explain": ("private", _CHAT),
    "/tokenize": ("private", {"prompt": "Hi"}),
    "/detokenize": ("private", {"tokens": [5]}),
    "/v1/embeddings": ("embed", {"input": "Hi"}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), ("embed", _RERANK)),
}


@pytest.fixture(scope="module")
def limited(team):
    return team.add_key(new_key(models=[NAME]))


def listed(client):
    return [model.id for model in client.openai.models.list()]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("plain", "sk-secret-in-plain"),
        ("by-variable", "sk-secret-in-a-variable"),
        ("by-file", "sk-secret-in-a-file"),
        ("by-hash", "sk-secret-hashed"),
        ("key-[0-9a-f]{8}", "sk-secret-without-a-name"),
    ],
)
def test_a_key_from_any_source_serves_both_sdks_under_its_name(team, name, key):
    client = team.client({"name": name, "key": key})
    assert client.openai.chat.completions.create(model=NAME, **_CHAT).choices[0].message.content
    assert client.anthropic.messages.create(model="claude-x", **_CHAT).content[0].text
    (((found, model), row),) = usage_of(client).items()
    assert re.fullmatch(name, found)
    assert (model, row["requests"]) == (NAME, 2)


@pytest.mark.parametrize(
    "key", ["plain", "TEAM_KEY", hashlib.sha256(b"sk-secret-hashed").hexdigest()]
)
def test_what_stands_in_the_file_for_a_key_is_not_one(team, key):
    client = team.client({"name": "nobody", "key": key})
    with pytest.raises(openai.AuthenticationError):
        client.openai.models.list()
    with pytest.raises(anthropic.AuthenticationError):
        client.anthropic.messages.create(model=NAME, **_CHAT)


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({}, [NAME, "other", "private", "its-alias", "embed", "tuned"]),
        ({"models": ["other", "embed"]}, ["other", "embed"]),
        ({"models": ["its-alias"]}, ["private", "its-alias"]),
        ({"models": ["t*"]}, [NAME, "tuned"]),
        ({"models": ["tuned"]}, ["tuned"]),
        ({"models": []}, []),
    ],
)
def test_a_key_sees_only_its_own_models(team, fields, seen):
    client = team.add_key(new_key(**fields))
    assert listed(client) == seen
    for name in listed(team.admin):
        status = 200 if name in seen else 404
        assert client.status(f"/v1/models/{name}") == status
        assert client.status(f"/tokenizer_info?model={name}") == status


def test_every_route_that_takes_a_model_is_tried_below(team):
    paths = team.admin.http.get("/openapi.json").json()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == set(POSTS)


@pytest.mark.parametrize("path", POSTS)
def test_a_model_of_others_is_refused_like_one_that_does_not_exist(team, limited, path):
    model, body = POSTS[path]
    assert team.admin.post(path, model=model, **body).status_code in (200, 503)  # It has no engine.
    refused, unknown = (limited.post(path, model=name, **body) for name in (model, "unknown"))
    assert refused.status_code == unknown.status_code == 404
    assert refused.text.replace(model, "unknown") == unknown.text


def test_a_request_without_a_model_gets_the_keys_first(team):
    assert team.add_key(new_key(models=["other"])).chat(model=None)["model"] == "other"


def test_a_listed_model_that_is_not_served_is_warned_of(team):
    client = team.add_key(new_key(models=["codre"]))
    assert team.logged(f"the key {client.name} may use 'codre'", level="warning")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{name: b}", "exactly one of"),
        ("{name: b, key: sk-secret-b, key_env: B}", "exactly one of"),
        ("{name: b, key: ' '}", "blank"),
        ("{name: b, key_env: UNSET_KEY}", "UNSET_KEY is not set"),
        ("{name: b, key_env: sk-secret-b}", "`key_env`"),
        ("{name: b, key_file: missing}", "Cannot read missing"),
        ("{name: b, key_sha256: sk-secret-b}", "`key_sha256`"),
        (f"{{name: b, key_sha256: {hashlib.sha256().hexdigest()}}}", "an empty key"),
        ("{name: b, key: sk-secret-a}", "the same as that of 'a'"),
        ("{name: a, key: sk-secret-b}", "`name`"),
        ('{name: "b\\nc", key: sk-secret-b}', "`name`"),
        ("{name: b, key: sk-secret-b, tokens_per_day: 0}", "`tokens_per_day`"),
        ("{name: b, key: sk-secret-b, token_per_day: 5}", "Did you mean `tokens_per_day`"),
    ],
)
def test_a_bad_key_entry_is_named_and_its_key_is_not(tmp_path, entry, cause):
    path = tmp_path / "team.yaml"
    path.write_text(f"model: m\nkeys:\n- {{name: a, key: sk-secret-a}}\n- {entry}\n")
    with pytest.raises(SetupError, match=rf"(?s)keys\[1\].*{cause}") as raised:
        Sources(path=path).load()
    assert "secret" not in raised.value.message
