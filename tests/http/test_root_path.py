"""`--root-path`, behind a proxy that strips the prefix and behind one that does not."""

import re

import pytest

from tests.support.gateway import NAME, Client, events_of
from tests.support.requests import user
from tokenway.config.sources import Sources
from tokenway.core.errors import SetupError

ROOTS = ["/team/a@b", "/v1", "/ui", "/health", f"/models/{NAME}", "/sessions/s"]
"""All but the first begin as a route does."""
CHAT = {"messages": [user("Hi")]}


def behind(gateway, root):
    return gateway("qwen", root_path=root, api_key=["k"], record="sessions")


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("is_stripped", [False, True])
def test_every_kind_of_path_is_served(gateway, root, is_stripped):
    http, base = behind(gateway, root).http, "" if is_stripped else root
    for route in ("/health", "/ui", "/ui/main.js", "/docs", "/v1/models", f"/v1/models/{NAME}"):
        assert http.get(base + route).status_code == 200, route
    for own in ("", f"/models/{NAME}", f"/sessions/one/models/{NAME}"):
        for end in ("", "/"):
            response = http.post(f"{base}{own}/v1/chat/completions{end}", json=CHAT)
            assert response.json()["choices"][0]["message"]["content"] == "Hello."
        assert response.headers.get("x-tokenway-session") == ("one" if "one" in own else None)
    assert events_of(http.post(f"{base}/v1/chat/completions", json=CHAT | {"stream": True}))


@pytest.mark.parametrize("root", ROOTS)
def test_no_path_under_it_gets_data_without_a_key(gateway, root):
    client = behind(gateway, root)
    stranger, escaped = Client(client.port, "wrong"), f"/%{ord(root[1]):x}{root[2:]}"
    for base in ("", root, root * 2, root * 3, escaped, f"{root}/ui", f"{root}/health", "/ui"):
        for route in ("/v1/models", "/status", "/metrics", "/sessions", "/openapi.json"):
            assert stranger.status(base + route) in (401, 404), base + route
        assert stranger.post(f"{base}/v1/chat/completions", **CHAT).status_code in (401, 405)
    assert not client.engine.requests
    assert [stranger.status(root + route) for route in ("/live", "/ui")] == [200, 200]


def test_what_the_server_links_to_is_under_it(gateway):
    http = behind(gateway, root := ROOTS[0]).http
    (link,) = re.findall(r"url: '(.*)'", http.get("/docs").text)
    assert link == f"{root}/openapi.json"
    description = http.get(link).json()
    assert [each["url"] for each in description["servers"]] == [root, root + "/models/{name}"]
    chat = description["paths"]["/v1/chat/completions"]["post"]
    assert [each["url"].startswith(root) for each in chat["servers"]] == [True] * 3
    assert http.get(f"{root}/ui/", follow_redirects=True).url.path == f"{root}/ui"


def test_it_is_matched_by_whole_segments_in_any_spelling(gateway):
    client = behind(gateway, ROOTS[0])
    assert client.status("/team/a%40b/v1/models") == 200
    assert client.status("/team/a@bv1/models") == client.status("/team/v1/models") == 404


def test_an_error_has_its_protocols_shape(gateway):
    client, path = behind(gateway, ROOTS[0]), f"{ROOTS[0]}/v1/messages"
    assert client.post(path).json()["type"] == "error"
    assert client.http.post(path, headers={"X": "a" * 70_000}).json()["type"] == "error"


@pytest.mark.parametrize("root", ["https://host/llm", "/a b", "/a?b", "/a/../b", "/a'b"])
def test_what_is_no_path_stops_the_start(root):
    with pytest.raises(SetupError, match="--root-path: it takes only the path of a URL"):
        Sources({"model": "m", "root_path": root}).load()
