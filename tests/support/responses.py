"""Requests to /v1/responses, whose replies are checked against OpenAI's types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.gateway import NAME, events_of
from tests.support.requests import WEATHER

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
THINK = {"reasoning": {"effort": "high"}}
TOOL = {"type": "function", **WEATHER["function"]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edit files.", "format": GRAMMAR}
FILES = {
    "type": "namespace",
    "name": "fs",
    "description": "The file system.",
    "tools": [{"type": "function", "name": "stat"}, PATCH],
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def stream(client, **body):
    """The events, after checking what holds for every stream."""
    response = client.post(PATH, stream=True, **{"input": "Hi", **body})
    events = events_of(response)
    names = [line[7:] for line in response.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    return events


def folded(events):
    """The output as a client builds it, checking each part's end against its deltas."""
    output, item, text = [], None, ""
    for event in events:
        kind = event["type"]
        if kind == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        if "output_index" in event:
            assert event["output_index"] == len(output)
            assert (event.get("item_id") or event["item"]["id"]) == item["id"]
        if "summary_index" in event:
            continue
        if kind.endswith(".delta"):
            text += event["delta"]
        elif kind == "response.output_item.done":
            output.append(event["item"])
            assert text_of(event["item"]) == text
            item = None
        elif kind.endswith(".done"):
            assert text_of(event.get("part", event)) == text
    assert item is None
    return output


def text_of(holder):
    holder = holder["content"][0] if "content" in holder else holder
    return next(holder[key] for key in ("text", "arguments", "input") if key in holder)


def without_ids(response):
    output = [{**item, "id": None, "call_id": None} for item in response["output"]]
    return {**response, "id": None, "created_at": None, "completed_at": None, "output": output}


def respond(client, **body):
    """The SDK's response, after checking that the stream says the same."""
    body = {"input": "Hi", **body}
    events = stream(client, **body)
    assert folded(events) == events[-1]["response"]["output"]
    raw = client.openai.responses.with_raw_response.create(model=NAME, extra_body=body)
    whole = json.loads(raw.text)
    assert without_ids(whole) == without_ids(events[-1]["response"])
    assert events[-1]["type"] == f"response.{whole['status']}"
    return Response.model_validate(whole)


def prompt(client):
    return client.engine.model_format.vocabulary.decode(client.engine.requests[-1].prompt)


def adjusted(response):
    assert response.status_code == 200, response.text
    return [*filter(None, response.headers.get("x-tokenway-adjusted", "").split(","))]


def result_of(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def refusal(client, **body):
    with pytest.raises(openai.BadRequestError) as caught:
        client.openai.responses.create(model=NAME, extra_body={"input": "Hi", **body})
    assert caught.value.type == "invalid_request_error"
    assert not client.engine.requests
    return caught.value
