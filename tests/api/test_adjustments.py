"""A request that cannot be served as written is adjusted and says so, or is refused if strict."""

import logging
import re

import pytest

from tests.support.requests import WEATHER, tool, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CAPPED = {"override_generation_config": {"max_new_tokens": 3}}
MISSPELLED = tool("f", count={"type": "int"})
CASES = {
    "max_tokens": ("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 9}),
    "tools[1].parameters.type": (
        "/v1/chat/completions",
        {"messages": [user("Hi")], "tools": [WEATHER, MISSPELLED], "tool_choice": "required"},
    ),
    "tools[1]": (
        "/v1/responses",
        {"input": "Hi", "tools": [{"type": "function", "name": "f"}, {"type": "web_search"}]},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", CASES)
def test_the_header_the_log_and_a_metric_name_the_field(gateway, caplog, field, stream):
    client, (path, body) = gateway("qwen", "One two three four", **CAPPED), CASES[field]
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


ASK = {"messages": [user("Hi")], "max_tokens": 9}
TOOL = {"name": "f", "input_schema": MISSPELLED["function"]["parameters"]}
OWN_NAMES = {
    "output_config.effort": ("/v1/messages", {**ASK, "output_config": {"effort": "max"}}),
    "reasoning_effort": ("/v1/messages", {**ASK, "reasoning_effort": "max"}),
    "tools[0].input_schema.type": (
        "/v1/messages",
        {**ASK, "tools": [TOOL], "tool_choice": {"type": "any"}, "stream": True},
    ),
}


@pytest.mark.parametrize("field", OWN_NAMES)
def test_a_field_has_the_name_that_the_request_gave_it(gateway, field):
    path, body = OWN_NAMES[field]
    assert gateway("harmony").post(path, **body).headers["x-tokenway-adjusted"] == field


FORMAT = {"type": "json_schema", "name": "count", "schema": {"type": "int"}}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (MESSAGES, {**ASK, "output_config": {"format": FORMAT}}, "output_config.format"),
        (MESSAGES, {**ASK, "output_format": FORMAT}, "output_format"),
        (RESPONSES, {"input": "Hi", "text": {"format": FORMAT}}, "text.format"),
    ],
)
def test_so_has_a_schema_that_is_refused(gateway, path, body, field):
    error = gateway("harmony").post(path, **body).json()["error"]
    assert error["message"].startswith(f"`{field}` cannot be enforced: `type`")


def test_a_request_that_is_served_as_written_has_no_header(gateway):
    response = gateway("qwen", strict=True, **CAPPED).try_chat()
    assert (response.status_code, response.headers.get("x-tokenway-adjusted")) == (200, None)


def explained(client, path, **body):
    reply = client.ok(f"{path}/render?explain=true", **body)
    return [(each["field"], each["cause"]) for each in reply["adjustments"]]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ARCHIVE = {"type": "file", "file": {"file_data": "data:application/zip;base64,AAAA"}}


@pytest.mark.parametrize(
    ("path", "field", "places"),
    [
        (CHAT, "messages", ["messages[0].content", "messages[1].content"]),
        (MESSAGES, "messages", ["messages[0].content", "messages[1].content"]),
        (RESPONSES, "input", ["input[0]", "input[1]"]),
        (RESPONSES, "messages", ["messages[0]", "messages[1]"]),
    ],
)
def test_every_cause_is_kept_with_its_place(gateway, path, field, places):
    history = [user([ARCHIVE, IMAGE, IMAGE]), user([IMAGE]), user("So?")]
    first, second = places
    assert explained(gateway("qwen"), path, **{field: history}, system="Be brief.") == [
        (field, f"`{first}` holds an image, and this model takes no images. There are 2 of these."),
        (field, f"`{second}` holds an image, and this model takes no images."),
        (field, f"`{first}` holds a file that is neither text nor a PDF."),
    ]


def test_a_long_history_hides_no_cause_and_makes_no_long_list(gateway):
    history = [user([ARCHIVE]), *[user([IMAGE])] * 1000, user("So?")]
    causes = [cause for _, cause in explained(gateway("qwen"), CHAT, messages=history)]
    assert len(causes) == 258
    assert causes[-2].endswith("There are 744 of these.")
    assert "a file" in causes[-1]


LIMITS = ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("family", "field", "body"),
    [
        *(("qwen", name, {"max_tokens": None, name: 10**7}) for name in LIMITS),
        ("llama", "thinking_budget", {"thinking_budget": 5}),
        ("llama", "thinking.budget_tokens", {"thinking": {"type": "adaptive", "budget_tokens": 5}}),
        ("llama", "reasoning", {"reasoning": "high"}),
        ("harmony", "reasoning.effort", {"reasoning": {"effort": "max"}}),
        ("harmony", "reasoning_effort", {"reasoning_effort": "max"}),
        ("harmony", "think", {"think": "max"}),
    ],
)
def test_a_cause_names_only_fields_that_the_request_has(gateway, path, family, field, body):
    body = {**({"input": "Hi"} if path == RESPONSES else ASK), **body}
    ((reported, cause),) = explained(gateway(family), path, **body)
    assert reported == gateway(family).post(path, **body).headers["x-tokenway-adjusted"] == field
    refusal = gateway(family, strict=True).post(path, **body).json()["error"]
    assert set(re.findall("`(.*?)`", cause + refusal["message"])) <= {field}
    assert refusal.get("param", field) in (field, "messages", "input")  # That of an overflow.


def test_the_servers_own_default_is_no_adjustment_of_a_request(gateway):
    client = gateway(
        "harmony", strict=True, default_chat_template_kwargs={"reasoning_effort": "max"}
    )
    assert "Reasoning: high" in client.render()["prompt"]
