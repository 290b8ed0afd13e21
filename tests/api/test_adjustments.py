"""A request that cannot be served as written is adjusted and says so, or is refused if strict."""

import logging

import pytest

from tests.support.requests import WEATHER, tool, user

CAPPED = {"override_generation_config": {"max_new_tokens": 3}}
UNIQUE = {"type": "array", "uniqueItems": True}
LOOSE = tool("f", names=UNIQUE)
CASES = {
    "max_tokens": ("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 9}),
    "tools[1].parameters.uniqueItems": (
        "/v1/chat/completions",
        {"messages": [user("Hi")], "tools": [WEATHER, LOOSE], "tool_choice": "required"},
    ),
    "tools[1]": (
        "/v1/responses",
        {"input": "Hi", "tools": [{"type": "function", "name": "f"}, {"type": "web_search"}]},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", CASES)
def test_the_header_the_log_and_a_metric_name_the_field(gateway, caplog, field, stream):
    client, (path, body) = gateway("qwen", **CAPPED), CASES[field]
    series = f'tokenway_adjusted_requests_total{{field="{field.replace("[1]", "")}"}}'
    before = client.metric(series)
    with caplog.at_level(logging.INFO, "tokenway.access"):
        response = client.post(path, **body, stream=stream)
        assert (response.status_code, response.headers["x-tokenway-adjusted"]) == (200, field)
        assert client.metric(series) == before + 1
    assert [field] in [record.fields.get("adjusted") for record in caplog.records]
    assert client.engine.requests[-1].sampling.max_tokens == 3


@pytest.mark.parametrize("field", CASES)
def test_a_strict_model_refuses_instead(gateway, field):
    client, (path, body) = gateway("qwen", strict=True, **CAPPED), CASES[field]
    response = client.post(path, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], client.engine.requests) == (400, field, [])
    assert "strict" in error["message"]


def test_a_request_that_is_served_as_written_has_no_header(gateway):
    response = gateway("qwen", strict=True, **CAPPED).try_chat()
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)
