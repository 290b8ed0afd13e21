"""Which of several models a request gets: by its `model`, by its base URL, and never by a guess."""

from unittest import mock
from urllib.parse import quote

import anthropic
import httpx
import openai
import pytest

from tests.support import gateway as support
from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.requests import user
from tokenway.config.keys import Key, digest_of
from tokenway.config.settings import PipelineSettings
from tokenway.gateway.callers import Callers
from tokenway.gateway.catalogue import Catalogue, ServedModel
from tokenway.pipeline.pipeline import Pipeline

LLAMA = "meta/llama"
ODD = ["/runs/v1/last/", "org/v1", "a/tokenize", "opus[1m] é", "x/v1/models/y", "a/sessions/b"]
KEYS = {
    "all": None,
    "one": (LLAMA,),
    "twins": ("coder", "short"),
    "templates": ("coder", "plain"),
    "chat and embed": ("coder", "sql", "embed"),
}
CHAT = {"messages": [user("Hi")], "max_tokens": 9}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi"},
    "/v1/completions": {"prompt": [7, 8]},
}
MARKED_UP = "<think>a<|eot_id|>"
"""The two families read this differently."""
POSTS = GENERATING | {
    "/v1/chat/completions/render": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": MARKED_UP, "add_special_tokens": False},
    "/detokenize": {"tokens": models.encode("llama", MARKED_UP)},
}


def served(family, *names, runner="auto", chat_template=None, **options):
    settings = PipelineSettings(model=models.folder(family), served_model_name=names, **options)
    formats = {"chat_template": chat_template} if chat_template else {}
    formats |= {"runner": runner} if runner != "auto" else {}
    engine = ScriptedEngine(settings, models.model(family, **formats))
    engine.play(f"From {family}.")
    return ServedModel.of(Pipeline(settings, engine.model_format, engine))


@pytest.fixture(scope="module")
def server():
    catalogue = Catalogue(
        [
            served("qwen", "coder", "claude-*", lora_modules={"sql": "/sql"}),
            served("llama", LLAMA, "llama", "claude-x", "*-latest"),
            served("qwen", "short", max_model_len=64),
            served("qwen", "plain", chat_template=models.template("llama")),
            served("llama", "embed", runner="pooling"),
            *(served("llama", name) for name in ODD),
        ]
    )
    keys = [Key(name, digest_of(name.encode()), models=allowed) for name, allowed in KEYS.items()]

    def with_all(engine, config, around=support.gateway_around):
        gateway = around(engine, config)
        gateway.catalogue, gateway.callers = catalogue, Callers(keys)
        return gateway

    with (
        mock.patch.object(support, "gateway_around", with_all),
        support.in_thread("qwen", record="sessions") as client,
    ):
        client.engines = {model.name: model.pipeline.engine for model in catalogue.models}
        yield client


@pytest.fixture
def ask(server):
    def ask(path, body=None, key="all", method=None):
        method = method or ("GET" if body is None else "POST")
        return server.http.request(
            method, server.url + path, json=body, headers={"authorization": f"Bearer {key}"}
        )

    return ask


def without_ids(reply):
    varying = ("id", "created", "created_at", "completed_at", "output")
    return {name: value for name, value in reply.json().items() if name not in varying}


@pytest.mark.parametrize(
    ("path", "body"), [*POSTS.items(), ("/tokenize", CHAT), ("/tokenizer_info", None)]
)
def test_no_model_is_guessed_and_the_refusal_says_what_works(ask, path, body):
    refused = ask(path, body)
    assert refused.status_code == 400
    assert "/models/NAME/" in refused.text and f"'coder', '{LLAMA}'" in refused.text

    named = ask(path, body | {"model": LLAMA}) if body else ask(f"{path}?model={LLAMA}")
    assert named.status_code == 200
    assert without_ids(ask(f"/models/{LLAMA}{path}", body)) == without_ids(named)
    assert without_ids(ask(path, body, key="one")) == without_ids(named)


def test_each_base_url_has_its_own_models_ids(ask):
    for name, family in (("coder", "qwen"), (LLAMA, "llama")):
        reply = ask(f"/models/{name}/tokenize", POSTS["/tokenize"]).json()
        assert reply["tokens"] == models.encode(family, MARKED_UP)


def test_models_with_one_tokenizer_need_no_name_where_they_agree(ask):
    reply = ask("/tokenize", {"prompt": MARKED_UP}, key="twins").json()
    assert (reply["tokens"], reply["max_model_len"]) == (models.encode("qwen", MARKED_UP), 64)
    back = ask("/detokenize", {"tokens": reply["tokens"]}, key="templates")
    assert back.json() == {"prompt": MARKED_UP}
    assert ask("/tokenizer_info", key="twins").json()["eos_token"] == "<|im_end|>"
    assert ask("/v1/completions", {"prompt": "a"}, key="twins").status_code == 400
    assert ask("/tokenize", CHAT, key="templates").status_code == 400


def test_a_model_is_no_guess_beside_its_adapters_and_models_for_other_routes(ask):
    key = "chat and embed"
    assert ask("/v1/chat/completions", CHAT, key).json()["model"] == "coder"
    assert ask("/v1/embeddings", {"input": "a"}, key).json()["model"] == "embed"
    assert ask("/tokenize", {"prompt": "a"}, key).status_code == 400
    assert ask("/models/sql/v1/chat/completions", CHAT, key).json()["model"] == "sql"


@pytest.mark.parametrize("name", ODD)
def test_a_name_may_hold_anything(ask, name):
    looks_like_a_route = name in ("x/v1/models/y", "a/sessions/b")
    for written in {quote(name, safe=""), quote(name, safe="" if looks_like_a_route else "/")}:
        assert ask(f"/models/{written}/v1/completions/", {"prompt": "a"}).json()["model"] == name
        assert ask(f"/models/{written}/v1/models").json()["data"][0]["id"] == name


@pytest.mark.parametrize(
    ("in_url", "in_body", "status"),
    [
        (LLAMA, LLAMA, 200),
        ("llama", "claude-x", 200),
        ("my-latest", "", 200),
        (LLAMA, "claude-latest", 200),
        (LLAMA, "coder", 400),
        (LLAMA, "gpt-4", 400),
        ("coder", "claude-x", 400),
        ("coder", "sql", 400),
        ("embed", None, 400),
        ("nobody", LLAMA, 404),
    ],
)
def test_a_model_in_the_body_must_be_the_urls(ask, in_url, in_body, status):
    response = ask(f"/models/{in_url}/v1/chat/completions", CHAT | {"model": in_body})
    assert response.status_code == status
    if status == 200:
        assert response.json()["choices"][0]["message"]["content"] == "From llama."
    else:
        assert response.json()["error"]["param"] == "model"


def test_a_key_learns_nothing_of_models_that_it_may_not_use(ask, server):
    hidden, unknown = (ask(f"/models/{name}/health", key="one") for name in ("coder", "nobody"))
    assert (hidden.status_code, hidden.text.replace("coder", "nobody")) == (404, unknown.text)
    for path in ("/models/coder/health", "/models/nobody/health", "/models/coder/ui"):
        assert httpx.get(server.url + path).status_code == 401
    error = ask("/models/nobody/v1/messages", CHAT, key="wrong").json()
    assert (error["type"], error["error"]["type"]) == ("error", "authentication_error")


def test_the_sdks_take_it_as_their_base_url(server):
    base = f"{server.url}/models/{LLAMA}"
    client = openai.OpenAI(base_url=f"{base}/v1", api_key="all")
    assert [model.id for model in client.models.list()] == [LLAMA, "llama", "claude-x"]
    response = client.responses.create(input="Hi")
    assert client.responses.retrieve(response.id).output_text == "From llama."
    messages = anthropic.Anthropic(base_url=base, api_key="all").messages
    with messages.stream(model="llama", **CHAT) as stream:
        assert stream.get_final_text() == "From llama."


def test_health_status_usage_and_metrics_are_that_models(ask, server):
    for name in ("coder", "short"):
        ask(f"/models/{name}/v1/chat/completions", CHAT)
    assert [model["id"] for model in ask("/models/short/status").json()["models"]] == ["short"]
    support.wait_for(lambda: {"coder", "short"} <= models_in(ask("/v1/usage")))
    assert models_in(ask("/models/short/v1/usage")) == {"short"}
    series = ask("/models/short/metrics").text
    assert 'model="short",route="/v1/chat/completions"' in series and '"coder"' not in series
    with mock.patch.object(server.engines["short"], "failure", "It is down."):
        paths = ("/models/short/health", "/models/coder/health", "/health")
        assert [ask(path).status_code for path in paths] == [503, 200, 200]


def models_in(usage):
    return {row["model"] for row in usage.json()["data"]}


@pytest.mark.parametrize("base", ["/models/{name}/sessions/{id}", "/sessions/{id}/models/{name}"])
def test_a_session_and_a_model_go_together(ask, base):
    url = base.format(name=LLAMA, id=(id := base[1:6]))
    for path, body in GENERATING.items():
        assert ask(url + path, body).headers["x-tokenway-session"] == id
    assert ask(f"{url}/tokenize", {"prompt": "a"}).status_code == 200
    session = ask(f"/models/{LLAMA}/sessions/{id}", {"reward": 1}, method="PATCH").json()
    assert (session["models"], session["call_count"], session["reward"]) == ([LLAMA], 4, 1)
    assert ask(base.format(name=LLAMA, id="a%2Fb") + "/v1/messages", CHAT).status_code == 400


@pytest.mark.parametrize(
    "path", ["/models", "/models/coder", "/models//status", "/models/coder/v3", "/models/coder/ui"]
)
def test_what_is_no_route_is_none_under_a_model(ask, path):
    assert ask(path).json()["error"]["code"] == "not_found"


def test_a_pattern_does_not_take_a_mistyped_route_for_a_name(ask):
    assert ask("/models/claude-x/v1/tokenize", {"prompt": "a"}).status_code == 404


def test_the_description_offers_it_as_a_server_for_every_route(ask):
    document = ask("/openapi.json").json()
    for servers in (document["servers"], document["paths"]["/v1/completions"]["post"]["servers"]):
        (url,) = (server["url"] for server in servers if "name" in server.get("variables", ()))
        assert ask(url.format(name=quote(LLAMA, safe="")) + "/tokenizer_info").status_code == 200
