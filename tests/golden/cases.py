"""The reference cases in ../shared/golden."""

import json

import pytest

from tests.support.models import SHARED
from tokenway.offline import ChatFormat

GOLDEN = SHARED / "golden"


def cases(pattern):
    """Where ../shared is missing, there is one case, and it fails."""
    lines = [
        line for path in sorted(GOLDEN.glob(pattern)) for line in path.read_bytes().split(b"\n")
    ]
    found = [json.loads(line) for line in lines if line]
    parameters = [pytest.param(case, id=case["id"]) for case in found]
    return pytest.mark.parametrize("case", parameters or [pytest.param(None, id="missing")])


def model_of(case):
    assert case, f"{GOLDEN} is missing"
    return case["id"].partition("/")[0]


def request_of(case):
    request = {key: value for key, value in case["request"].items() if key != "model"}
    if "current_date" in case:
        request["chat_template_kwargs"] = {"current_date": case["current_date"]}
    return request


def _texts(request):
    for tool in request.get("tools", ()):
        yield tool["function"].get("description", "")
    for message in request["messages"]:
        if isinstance(message.get("content"), str):
            yield message["content"].strip()
        for call in message.get("tool_calls") or ():
            yield from map(str, json.loads(call["function"]["arguments"]))


def assert_is_the_makers_unless_it_loses_input(model, request, case):
    rendered = ChatFormat(model).render(request)
    if rendered.prompt != case["prompt"]:
        assert rendered.adjusted, case["id"]
        texts = list(_texts(request))
        counts = [
            sum(map(prompt.count, filter(None, texts)))
            for prompt in (case["prompt"], rendered.prompt)
        ]
        assert counts[0] < counts[1], case["id"]
