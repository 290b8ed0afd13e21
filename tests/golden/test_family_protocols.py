"""Every reference family behind a server."""

import json

import pytest

from tests.support import families
from tests.support.gateway import in_thread
from tests.support.protocols import as_messages, as_responses
from tests.support.replies import answer
from tests.support.requests import THINK

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module", params=families.NAMES)
def served(request):
    """With the case of the most calls among those that answer a first message."""
    cases = [
        case
        for case in families.cases(request.param, "outputs")
        if len(case["request"]["messages"]) == 1 and case["expect"]["finish_reason"] != "length"
    ]
    case = max(
        cases, key=lambda c: (bool(c["expect"]["reasoning"]), len(c["expect"]["tool_calls"]))
    )
    with in_thread(families.on_bytes(request.param)) as client:
        yield client, case


def from_responses(reply):
    def texts(kind):
        items = [item for item in reply["output"] if item["type"] == kind]
        return "".join(part["text"] for item in items for part in item["content"]) or None

    calls = [item for item in reply["output"] if item["type"] == "function_call"]
    found = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return texts("reasoning"), texts("message"), found


def from_messages(reply):
    def texts(kind):
        return "".join(block[kind] for block in reply["content"] if block["type"] == kind) or None

    calls = [(b["name"], b["input"]) for b in reply["content"] if b["type"] == "tool_use"]
    return texts("thinking"), texts("text"), calls


def test_all_three_protocols_give_the_reference_reply(served):
    client, case = served
    wanted, request = case["expect"], dict(case["request"])
    calls = [(call["name"], call["arguments"]) for call in wanted["tool_calls"]]
    expected = (wanted["reasoning"], wanted["content"], calls)
    del request["model"]
    client.engine.play(case["output"])

    got = answer(client, **request)
    found = [(name, json.loads(arguments)) for name, arguments in got["calls"]]
    assert (got["reasoning"], got["content"], found) == expected
    assert "malformed" not in got

    conversation = request["messages"], request.get("tools", ())
    options = THINK if wanted["reasoning"] else {}
    reply = client.ok("/v1/responses", **as_responses(*conversation), **options)
    assert from_responses(reply) == expected
    reply = client.ok("/v1/messages", **as_messages(*conversation), **options)
    assert from_messages(reply) == expected


def test_a_thought_is_closed_at_its_budget_as_the_model_would_close_it(served):
    client, case = served
    thought, model = case["expect"]["reasoning"], client.engine.model_format
    if thought is None:
        assert not families.spec(case["id"].partition("/")[0])["thinking_on"]
        return
    request = {key: value for key, value in case["request"].items() if key != "model"}
    opening, _, rest = case["output"].partition(thought)
    client.engine.play(opening + thought * 9, "")
    probe = client.chat(**request, thinking_token_budget=6)
    written = model.vocabulary.decode(client.engine.requests[-1].prompt)
    kept = probe["choices"][0]["message"]["reasoning"]
    closing = written.rpartition(kept)[2]
    assert thought.startswith(kept)
    assert closing.strip()
    assert rest.startswith(closing.rstrip("\n"))

    client.engine.play(opening + thought * 9, rest.removeprefix(closing.rstrip("\n")))
    got = answer(client, **request, thinking_token_budget=6)
    names = [call["name"] for call in case["expect"]["tool_calls"]]
    assert (got["reasoning"], got["content"]) == (kept, case["expect"]["content"])
    assert ([name for name, _ in got["calls"]], got.get("malformed")) == (names, None)
