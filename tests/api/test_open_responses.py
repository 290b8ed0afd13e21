"""Objects and events against the Open Responses schema, and reasoning as a summary."""

import json
from typing import get_args

import pytest
from openresponses_types import types
from pydantic import BaseModel

from tests.support.gateway import NAME, events_of
from tests.support.requests import dsml
from tests.support.responses import CITY, PATH, THINK, TOOL, respond, stream
from tokenway.core.errors import GenerationFailed

EVENTS = {
    kind.value: model
    for name, model in vars(types).items()
    if name.endswith("StreamingEvent") and issubclass(model, BaseModel)
    for kind in get_args(model.model_fields["type"].annotation)
    or model.model_fields["type"].annotation
}
TURN = "I must look.</think>One moment." + dsml("get_weather", city="Oslo")
NAMED = {"type": "function", "name": "get_weather"}
SCHEMA = {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
REQUESTS = [
    {},
    {"tools": [TOOL], "reasoning": {"effort": "high", "summary": "auto"}},
    {"tools": [TOOL], "tool_choice": NAMED, "include": ["reasoning.encrypted_content"], **THINK},
    {"tools": [TOOL], "tool_choice": {"type": "allowed_tools", "tools": [NAMED]}},
    {"max_output_tokens": 2, "truncation": "middle", "text": {"format": {"type": "json_object"}}},
    {"top_logprobs": 2, "background": True, "service_tier": "flex", "max_tool_calls": 3},
    {"include": ["message.output_text.logprobs"], "return_token_ids": True},
]


def check(model, value):
    model.model_validate_json(json.dumps(value), strict=True)


def checked_events(client, **body):
    """Returns the types that the schema lacks."""
    events = events_of(client.post(PATH, input="Hi", stream=True, **body))
    for event in events:
        if event["type"] in EVENTS:
            check(EVENTS[event["type"]], event)
    return {event["type"] for event in events} - EVENTS.keys()


@pytest.mark.parametrize("body", REQUESTS)
def test_objects_and_events_fit_but_for_openais_names_of_the_reasoning_events(gateway, body):
    client = gateway("v32", TURN)
    response = client.ok(PATH, input="Hi", **body)
    check(types.ResponseResource, response)
    check(types.ResponseResource, client.http.get(f"{PATH}/{response['id']}").json())
    own = {"response.reasoning_text.delta", "response.reasoning_text.done"}
    assert checked_events(client, **body) == (own if "reasoning" in body else set())


@pytest.mark.parametrize("body", [*REQUESTS[1:3], SCHEMA])
def test_with_the_flag_everything_fits(gateway, body):
    assert checked_events(gateway("v32", TURN, open_responses=True), **body) == set()


def test_a_failure_fits(gateway):
    assert checked_events(gateway("v32", ["Half a", GenerationFailed("It gave up.")])) == set()


def test_a_response_shows_the_values_that_were_used(gateway):
    defaults = {"override_generation_config": {"temperature": 0.25}, "truncation": "auto"}
    client = gateway("v32", '{"city": "Oslo"}', **defaults)
    response = respond(client, top_p=0.5, **SCHEMA)
    assert (response.temperature, response.top_p, response.truncation) == (0.25, 0.5, "auto")
    assert response.text.format.schema_ == CITY
    assert response.completed_at >= response.created_at


@pytest.mark.parametrize("field", ["summary", "generate_summary"])
def test_the_reasoning_is_also_the_summary_if_one_is_asked_for(gateway, field):
    client, reasoning = gateway("v32", TURN), {"effort": "high", field: "auto"}
    thought = respond(client, tools=[TOOL], reasoning=reasoning).output[0]
    assert thought.summary[0].text == thought.content[0].text == "I must look."
    with client.openai.responses.stream(model=NAME, input="Hi", reasoning=reasoning) as events:
        added, *deltas, done, closed = (e for e in events if "summary" in e.type)
    assert added.type == "response.reasoning_summary_part.added"
    assert "".join(event.delta for event in deltas) == done.text == closed.part.text
    assert done.text == "I must look."
    assert not [event for event in stream(client, **THINK) if "summary" in event["type"]]
