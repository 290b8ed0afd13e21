"""Every route of OpenAI's SDK is served, or says that it is not."""

import re
from pathlib import Path

import openai
import pytest

from tests.support.gateway import NAME

_CALL = re.compile(
    r'self\._(get|post|put|patch|delete)(?:_api_list)?\(\s*(?:path_template\(\s*)?"([^"]+)"'
)
SERVED = {
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /v1/embeddings",
    "GET /v1/models",
    "GET /v1/models/ID",
    "POST /v1/responses",
    "POST /v1/responses/compact",
    "POST /v1/responses/input_tokens",
    "GET /v1/responses/ID",
    "DELETE /v1/responses/ID",
    "GET /v1/responses/ID/input_items",
}


def routes_of_the_sdk():
    for path in Path(openai.__file__).with_name("resources").rglob("*.py"):
        for method, route in _CALL.findall(path.read_text(encoding="utf-8")):
            yield f"{method.upper()} /v1{re.sub('{.*?}', 'ID', route).partition('?')[0]}"


def test_each_route_of_the_sdk_is_served_or_named_as_missing(gateway):
    client, routes = gateway("qwen"), set(routes_of_the_sdk())
    assert routes > SERVED and len(routes) > 300
    for route in routes:
        response = client.http.request(*route.split(), json={})
        is_missing = f"This server does not have {route}." in response.text
        assert is_missing == (route not in SERVED), (route, response.text)
        assert response.status_code == 404 if is_missing else response.status_code != 405


@pytest.mark.parametrize("base", ["", f"/models/{NAME}", "/sessions/s"])
@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda sdk: sdk.chat.completions.list(), "Use /v1/responses"),
        (lambda sdk: sdk.responses.cancel("resp_1"), "close the connection"),
        (lambda sdk: sdk.models.delete("org/model"), "configuration"),
        (lambda sdk: sdk.batches.list(), "`tokenway batch`"),
        (lambda sdk: sdk.files.create(file=bytes(300_000), purpose="batch"), "data: URL"),
    ],
)
def test_the_sdk_is_told_what_to_use(gateway, base, use, advice):
    client = gateway("qwen", record="sessions")
    with pytest.raises(openai.NotFoundError, match=advice) as refusal:
        use(client.openai.with_options(base_url=f"{client.url}{base}/v1"))
    assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("route", "allowed"),
    [
        ("PUT /v1/chat/completions", "POST"),
        ("GET /v1/chat/completions/render", "POST"),
        ("GET /v1/responses", "POST"),
        ("GET /v1/responses/compact", "POST"),
        ("DELETE /v1/responses/input_tokens", "POST"),
        ("POST /v1/responses/resp_1", "DELETE, GET"),
        ("POST /v1/models", "GET"),
    ],
)
def test_a_wrong_method_on_a_route_of_ours_is_a_405(gateway, route, allowed):
    response = gateway("qwen").http.request(*route.split())
    assert (response.status_code, response.headers["allow"]) == (405, allowed)
    assert f"takes {allowed}" in response.json()["error"]["message"]


def test_a_websocket_is_told_to_use_http(gateway):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    response = gateway("qwen").http.get("/v1/responses", headers=headers)
    assert response.status_code == 426
    assert "no WebSocket. Use POST" in response.json()["error"]["message"]
