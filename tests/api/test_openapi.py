import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.gateway import NAME
from tests.support.requests import user
from tests.support.sessions import Episode

POOLING = ["/v1/embeddings", "/v1/rerank"]
POSTS = [
    *POOLING,
    "/v1/chat/completions",
    "/v1/chat/completions/render",
    "/v1/completions",
    "/v1/completions/render",
    "/v1/responses",
    "/v1/responses/render",
    "/v1/responses/compact",
    "/v1/responses/compact/render",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/render",
    "/v1/messages/count_tokens",
    "/inference/v1/generate",
    "/explain",
    "/tokenize",
    "/detokenize",
]
NEEDED = {"messages", "input", "prompt", "tokens", "token_ids", "max_tokens", "query", "documents"}


@pytest.fixture
def client(gateway):
    return gateway("v32", "hm</think>Hi")


def test_every_body_is_described(client):
    paths = client.http.get("/openapi.json").json()["paths"]
    assert {
        path for path, methods in paths.items() if "requestBody" in methods.get("post", {})
    } == {*POSTS, "/v2/rerank", "/rerank"}
    assert client.status("/docs") == 200


@pytest.mark.parametrize(
    ("method", "path", "mode"),
    [
        *(("POST", path, mode) for path in POSTS for mode in GenerationMode),
        ("GET", "/v1/models/{id}", GenerationMode.POSITIVE),
        ("GET", "/v1/responses/{id}/input_items", GenerationMode.NEGATIVE),
        *(("GET", "/v1/usage", mode) for mode in GenerationMode),
    ],
)
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(gateway, client, method, path, mode):
    if path in POOLING:
        client = gateway("v32", runner="pooling")
    operation = schemathesis.openapi.from_url(f"{client.url}/openapi.json")[path][method]

    @settings(max_examples=15)
    @given(operation.as_strategy(generation_mode=mode), st.randoms())
    def check(case, random):
        if isinstance(case.body, dict):
            # Most requests would otherwise end at the model's name, or at the first bad option.
            optional = set(case.body) - NEEDED
            case.body = {
                k: v for k, v in case.body.items() if k not in optional or random.random() < 0.3
            }
            case.body["model"] = NAME
        response = case.call(base_url=client.url)
        assert response.status_code < 500, response.text

    check()


def test_the_routes_that_generate_are_described_under_a_session_too(gateway):
    client = gateway("qwen", record="sessions")
    paths = client.http.get("/openapi.json").json()["paths"]
    servers = {path: each.get("post", {}).get("servers") for path, each in paths.items()}
    recorded = {path: each[1]["url"] for path, each in servers.items() if each}
    assert len(recorded) == 6
    for path, url in recorded.items():
        raw = {"/v1/completions": {"prompt": "Hi"}, "/inference/v1/generate": {"token_ids": [5]}}
        said = raw.get(path, {"messages": [user("Hi")]})
        client.ok(url.format(id="described") + path, **said, max_tokens=5)
    assert client.http.get("/sessions/described").json()["call_count"] == 6


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/sessions"),
        ("GET", "/sessions/{id}/trajectories"),
        ("GET", "/sessions/{id}/calls/{index}"),
        ("PATCH", "/sessions/{id}"),
    ],
)
def test_schemathesis_finds_no_server_error_in_a_session(gateway, method, path, mode):
    client = gateway("qwen", record="sessions")
    episode = Episode(client).ask("One")
    operation = schemathesis.openapi.from_url(f"{client.url}/openapi.json")[path][method]

    @settings(max_examples=15)
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        if "{id}" in path:
            case.path_parameters["id"] = episode.id
        response = case.call(base_url=client.url)
        assert response.status_code < 500, response.text

    check()
    assert episode.chains() == [[0]]
