"""/v1/responses/input_tokens gives the `usage.input_tokens` of the same request."""

import pytest

from tests.support import vision
from tests.support.gateway import NAME, in_thread
from tests.support.requests import assistant, user
from tests.support.responses import CITY, FILES, THINK, TOOL, adjusted, result_of

PATH = "/v1/responses/input_tokens"
SMALL = {"max_model_len": 1024}
LONG = [user("word " * 200), assistant("Yes."), user("word " * 200), assistant("Yes."), user("So")]
CALL = {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": "{}"}


@pytest.mark.parametrize(
    "body",
    [
        {"input": "Hi", "instructions": "Be brief.", **THINK},
        {"input": [user("Hi"), CALL, result_of("c1", "Warm")], "tools": [TOOL, FILES]},
        {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}},
        {"input": LONG * 3, "truncation": "auto"},
        {"input": [*LONG, {"type": "compaction_trigger"}]},
    ],
)
def test_the_count_is_the_usage_and_needs_no_engine(gateway, body):
    script = '{"city": "Oslo"}'
    client = gateway("v32", f"Hm.</think>{script}" if "reasoning" in body else script, **SMALL)
    count = client.openai.responses.input_tokens.count(model=NAME, **body)
    assert (count.object, client.engine.requests) == ("response.input_tokens", [])
    assert count.input_tokens == client.ok("/v1/responses", **body)["usage"]["input_tokens"]


def test_a_stored_chain_counts_also_where_it_is_replayed(gateway):
    client = gateway("v32", "Hm.</think>Yes.", replay=True)
    first = client.ok("/v1/responses", input="Hi", **THINK)
    body = {"input": "So", "previous_response_id": first["id"]}
    usage = client.ok("/v1/responses", **body)["usage"]
    assert client.ok(PATH, **body)["input_tokens"] == usage["input_tokens"]


def test_an_input_that_overflows_is_counted(gateway):
    small, large = gateway("v32", **SMALL), gateway("v32")
    assert small.post("/v1/responses", input=LONG * 3).status_code == 400
    usage = large.ok("/v1/responses", input=LONG * 3)["usage"]
    assert small.ok(PATH, input=LONG * 3)["input_tokens"] == usage["input_tokens"]


def test_adjustments_and_errors_are_those_of_the_request(gateway):
    client = gateway("v32")
    assert adjusted(client.post(PATH, input="Hi", background=True)) == ["background"]
    assert client.post(PATH).json()["error"]["param"] == "input"


@pytest.mark.slow
def test_images_count_as_the_engine_counts_them_and_leave_no_call_in_a_session():
    picture = {"type": "input_image", "image_url": vision.data_url(vision.picture(size=(64, 64)))}
    body = {"input": [user([picture])], "max_output_tokens": 2}
    with in_thread(
        vision.folder_with_weights(), engine="transformers", record="sessions"
    ) as client:
        count = client.ok(f"/sessions/s{PATH}", **body)["input_tokens"]
        assert client.status("/sessions/s") == 404
        assert count == client.ok("/v1/responses", **body)["usage"]["input_tokens"]
        assert count > len(client.ok("/v1/responses/render", **body)["token_ids"])
