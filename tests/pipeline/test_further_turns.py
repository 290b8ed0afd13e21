"""A further turn reuses the work on its history, and gets the prompt that a first one would."""

from dataclasses import replace
from random import Random

import pytest

from tests.support import families, models
from tests.support.histories import History, as_sent
from tests.support.protocols import as_messages, as_responses
from tests.support.requests import WEATHER, assistant, call, result, user
from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Conversation, Message
from tokenway.core.errors import InvalidRequest
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.prepare import prepare_now
from tokenway.pipeline.samples import history_of
from tokenway.protocols.decoding import decode_json
from tokenway.protocols.endpoints import ENDPOINTS
from tokenway.protocols.responses import history
from tokenway.protocols.turns import Turn
from tokenway.tokens import encoder
from tokenway.tokens.guard import Guard
from tokenway.tokens.patterns import Splitter

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
MODELS = [
    *(pytest.param(models.model, name, id=name) for name in models.FAMILIES),
    *(
        pytest.param(families.on_bytes, name, id=name, marks=pytest.mark.golden)
        for name in families.NAMES[::3]
    ),
]


def _field(protocol):
    return "input" if protocol == "responses" else "messages"


def server(model, protocol="chat"):
    settings = PipelineSettings(model=model.files.name)
    catalogue = Catalogue.without_engine(settings, model)

    def render(body):
        raw = decode_json(as_sent(body), settings)
        request = prepare_now(catalogue, ENDPOINTS[ROUTES[protocol]], raw)
        return request.prompt(must_fit=False), request.adjustments.explained()

    return render


@pytest.mark.parametrize("protocol", ROUTES)
@pytest.mark.parametrize(("load", "name"), MODELS)
def test_warm_ids_equal_cold_ones(load, name, protocol, monkeypatch):
    monkeypatch.setattr(encoder, "_WORTH_CONTINUING", 600)
    model, random = load(name), Random(name)
    warm, messages = server(model, protocol), [user("Go")] * 3
    field = _field(protocol)
    typed = random.choice(list(model.vocabulary.controls))
    for seed in range(8):
        body = getattr(History(seed, random.choice(["", f" {typed}", typed[:-1]])), protocol)()
        messages = messages + body[field]
        if seed % 4 == 3:
            del messages[random.randrange(3, len(messages))]
        body |= {field: messages, "chat_template_kwargs": {"current_date": "2026-01-02"}}
        # An attachment in the last user message could be refused.
        messages += [user("On"), assistant("So")][: 1 + (seed % 3 == 2)]
        body["continue_final_message"] = seed % 3 == 2
        (prompt, causes), (cold, cold_causes) = warm(body), server(model, protocol)(body)
        assert (prompt.text, causes) == (cold.text, cold_causes)
        assert prompt.ids == model.encode(cold.text)


@pytest.mark.parametrize(
    "pair", [({"a": 1, "b": 2}, {"b": 2, "a": 1}), ({"a": 1}, {"a": True}), ({"a": 1}, {"a": 1.0})]
)
def test_messages_that_only_python_takes_for_equal_are_kept_apart(pair):
    model = models.model("v32")
    warm = server(model)
    for arguments in (pair[0], pair[0], pair[1]):
        made = {"id": "a", "function": {"name": "f", "arguments": arguments}}
        body = {"messages": [*[user("Go")] * 8, assistant(None, made), result("1", "a")]}
        assert warm(body)[0].text == server(model)(body)[0].text


def test_a_message_that_comes_again_elsewhere_gets_the_key_of_that_place():
    random = Random(0)
    seen = [Message(role, (text,)) for role in ("user", "assistant") for text in "ab"]
    for _ in range(200):
        messages, owner = random.choices(seen, k=random.randint(1, 4)), random.choice("xy")
        unseen = Conversation(tuple(map(replace, messages)))
        assert history_of(Conversation(tuple(messages)), owner) == history_of(unseen, owner)


def test_an_item_that_is_a_message_and_a_tool_is_each_in_its_place():
    model = models.model("v32")
    warm, both = server(model), user("Go") | WEATHER
    body = {"messages": [both] * 8, "tools": [both]}
    cold = server(model)(body)[0].text
    assert "get_weather" in cold
    assert [warm(body)[0].text for _ in range(3)] == [cold] * 3


@pytest.mark.parametrize("protocol", ROUTES)
def test_a_bad_item_in_a_known_history_is_refused_by_its_place(protocol):
    render, field = server(models.model("v32"), protocol), _field(protocol)
    body = {field: [user(f"Step {number}.") for number in range(9)], "max_tokens": 9}
    for _ in range(2):
        render(body)
    with pytest.raises(InvalidRequest) as refusal:
        render(body | {field: [*body[field], 5]})
    assert refusal.value.param == f"{field}[9]"


def test_a_stored_chain_gives_the_prompt_of_its_whole_history(gateway):
    """A further input may go on with the turn that the last response began."""
    client, items, previous = gateway("v32", "Noted."), [], None
    late = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    for number in range(12):
        new = [late] * (number % 3 == 2) + [user(f"Step {number}.")]
        response = client.ok(ROUTES["responses"], input=new, previous_response_id=previous)
        items, previous = items + new, response["id"]
        cold, _ = server(client.engine.model_format, "responses")({"input": items})
        assert client.engine.requests[-1].prompt == cold.ids
        items += response["output"]


@pytest.mark.parametrize("protocol", ROUTES)
@pytest.mark.parametrize("family", ["v32", "qwen"])
def test_only_what_is_new_is_converted_guarded_and_split(family, protocol, monkeypatch):
    render = server(models.model(family), protocol)
    messages = [user(f"Work through {family} on {protocol}.")]
    spell = {"messages": as_messages, "responses": as_responses}.get(protocol)

    def turn(steps):
        for _ in range(steps):
            id = f"step{len(messages)}"
            made = call("get_weather", {"city": id}, id)
            messages.extend([assistant(None, made), result(f"{id} is sunny. " * 30, id)])
        render(spell(messages) if spell else {"messages": messages, "tools": [WEATHER]})

    def spy(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, **more: calls.append(given) or function(*given, **more)
        )
        return calls

    turn(60), turn(1)
    is_by_exchange = protocol == "responses"  # The last result is read again with the new call.
    converted = spy(history.History, "add") if is_by_exchange else spy(Turn, "messages")
    guarded = spy(Guard, "_message")
    split, guarded_tools = spy(Splitter, "split"), spy(Guard, "_tool")
    turn(1)
    assert len(converted) == len(guarded) == 2 + is_by_exchange
    assert not guarded_tools
    assert 0 < sum(len(text) for _, text in split) < 2500
