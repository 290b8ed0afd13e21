"""`store`, `previous_response_id`, item references, and the routes for stored responses."""

import json
import sqlite3
from contextlib import closing

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.gateway import NAME, Client, run_batch, wait_for
from tests.support.requests import assistant, dsml, user
from tests.support.responses import PATH, THINK, TOOL, adjusted, prompt, result_of, stream
from tokenway.config.settings import PipelineSettings

TURN = "I must look.</think>One moment." + dsml("get_weather", city="Oslo")
LOOP = {"tools": [TOOL], **THINK}


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def status(client, response):
    return client.http.get(f"{PATH}/{response['id']}").status_code


def chain(client, *texts, **body):
    responses = []
    for text in texts:
        previous = responses[-1]["id"] if responses else None
        responses.append(client.ok(PATH, input=text, previous_response_id=previous, **body))
    return responses


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return tmp_path_factory.mktemp("responses") / "store.db"


@pytest.fixture
def keyed(gateway, database):
    """Two keys of one server, whose store is a file of 100 kB."""
    options = {"store": f"sqlite:///{database}", "stored_responses_bytes": 100_000}
    client = gateway("v32", api_key=["one", "two"], **options)
    with closing((other := Client(client.port, "two")).http):
        yield client, other


def stored_bytes(database):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("SELECT total(length(data)) FROM record_parts").fetchone()[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_is_stored_by_default_until_it_is_deleted(gateway, streamed):
    client, body = gateway("v32", TURN), {"input": "Hi", "metadata": {"a": "b"}, **LOOP}
    response = stream(client, **body)[-1]["response"] if streamed else client.ok(PATH, **body)
    assert response["store"] is True
    assert client.http.get(path := f"{PATH}/{response['id']}").json() == response
    include = ["reasoning.encrypted_content"]
    assert (
        client.openai.responses.retrieve(response["id"], include=include)
        .output[0]
        .encrypted_content
    )
    assert client.http.get(path, params={"stream": "true"}).status_code == 400
    deleted = {"id": response["id"], "object": "response", "deleted": True}
    assert client.http.delete(path).json() == deleted
    assert (status(client, response), client.http.delete(path).status_code) == (404, 404)


def test_a_chain_and_references_give_the_prompt_of_the_whole_history(gateway):
    client = gateway("v32", TURN, TURN, "</think>Wet.")
    history, references, previous = [], [], None
    new = [user("Weather?")]
    for turn in range(3):
        body = {"instructions": f"Turn {turn}.", **LOOP}
        response = client.ok(PATH, input=new, previous_response_id=previous, **body)
        assert response["previous_response_id"] == previous
        forms = [
            {"input": history + new},
            {"input": references + new},
            {"input": new, "previous_response_id": previous},
        ]
        for form in forms:
            rendered = client.post(f"{PATH}/render", **form, **body)
            assert adjusted(rendered) == []
            assert rendered.json()["token_ids"] == list(client.engine.requests[-1].prompt)
        history += new + (output := response["output"])
        references += new + [reference(item) for item in output]
        previous, new = response["id"], [result_of(output[-1].get("call_id"), f"{turn}°")]
    assert prompt(client).count(TURN) == 2
    assert "Turn 0." not in prompt(client)


@pytest.mark.parametrize(
    "kept",
    [{}, {"summary": [], "content": None}, {"summary": [{"type": "summary_text", "text": ""}]}],
)
def test_a_thought_that_comes_back_without_its_text_is_found_by_its_id(gateway, kept):
    client = gateway("v32", TURN)

    def go_on(output, **thought):
        bare = {"type": "reasoning", "id": output[0]["id"], **kept, **thought}
        history = [user("Weather?"), bare, *output[1:], result_of(output[-1]["call_id"], "Wet")]
        return client.post(PATH, input=history, **LOOP)

    stored = client.ok(PATH, input="Weather?", **LOOP)["output"]
    second = go_on(stored)
    assert (adjusted(second), prompt(client).count(TURN)) == ([], 1)
    result = result_of(second.json()["output"][-1]["call_id"], "Dry")
    client.ok(PATH, input=[result], previous_response_id=second.json()["id"], **LOOP)
    assert prompt(client).count(TURN) == 2

    go_on(stored, summary=[{"type": "summary_text", "text": "Edited."}])
    assert "<think>Edited.</think>" in prompt(client)
    assert adjusted(go_on(stored, id="rs_of_another_server")) == []
    unstored = client.ok(PATH, input="Weather?", store=False, **LOOP)["output"]
    assert adjusted(go_on(unstored)) == ["input[1]"]
    assert "<think></think>One moment." in prompt(client)


def test_a_chain_can_branch_and_holds_references_and_added_tools(gateway):
    client = gateway("v32", "Blue.", "Sure.")
    colour = client.ok(PATH, input="Colour?")["output"][0]
    added = {"type": "additional_tools", "tools": [TOOL]}
    root = client.ok(PATH, input=[added, user("Recall"), {"id": colour["id"]}, user("Sure?")])
    for own, other in ("Left", "Right"), ("Right", "Left"):
        client.ok(PATH, input=own, previous_response_id=root["id"])
        assert all(text in prompt(client) for text in ("Blue.", "get_weather", "Sure.", own))
        assert other not in prompt(client)


def test_input_items_are_paged_in_both_orders_and_can_be_referred_to(gateway):
    client = gateway("v32", "Yes.")
    same_ids = [user(text) | {"id": "mine"} for text in "AB"]
    *_, last = chain(client, [*same_ids, assistant("C"), user("D")], "E")
    path, items = f"{PATH}/{last['id']}/input_items", client.openai.responses.input_items
    page = ResponseItemList.model_validate(client.http.get(path, params={"limit": 2}).json())
    assert (page.has_more, page.first_id, page.last_id) == (True, *(i.id for i in page.data))
    ascending = list(items.list(last["id"], order="asc", limit=4))
    assert [item.content[0].text for item in ascending] == ["A", "B", "C", "D", "Yes.", "E"]
    assert list(items.list(last["id"], limit=1)) == ascending[::-1]

    client.ok(PATH, input=[{"type": "item_reference", "id": ascending[3].id}])
    assert "<｜User｜>D<｜Assistant｜>" in prompt(client)
    for query, expected in ({"limit": 0}, 400), ({"order": "up"}, 400), ({"after": "x"}, 404):
        response = client.http.get(path, params=query)
        assert (response.status_code, response.json()["error"]["param"]) == (expected, *query)


def test_another_key_finds_nothing(keyed):
    owner, other = keyed
    owner.engine.play("A secret.")
    response = owner.ok(PATH, input="Hi")
    path, unknown = f"{PATH}/{response['id']}", other.http.get(f"{PATH}/resp_{'0' * 24}")
    for found in (
        other.http.get(path),
        other.http.get(f"{path}/input_items"),
        other.http.delete(path),
    ):
        assert (found.status_code, found.json()) == (404, unknown.json())
    for route in PATH, f"{PATH}/render":
        error = other.post(route, input="On", previous_response_id=response["id"])
        assert (error.status_code, error.json()["error"]["code"]) == (
            404,
            "previous_response_not_found",
        )
    history = [user("Hi"), reference(response["output"][0]), user("On")]
    assert adjusted(other.post(PATH, input=history)) == ["input[1]"]
    assert "A secret." not in prompt(owner)
    assert status(owner, response) == 200


def test_without_keys_any_caller_finds_a_response(gateway):
    client = gateway("v32")
    with closing((other := Client(client.port, "another")).http):
        assert status(other, client.ok(PATH, input="Hi")) == 200


def test_store_false_and_rendering_keep_nothing(keyed, database):
    client, _ = keyed
    [first], before = chain(client, "Hi"), stored_bytes(database)
    body = {"input": "On", "previous_response_id": first["id"]}
    client.ok(f"{PATH}/render", **body)
    response = client.ok(PATH, store=False, **body)
    assert (response["store"], status(client, response)) == (False, 404)
    assert stored_bytes(database) == before


def test_a_turn_stores_only_what_is_new_in_it(keyed, database):
    client, _ = keyed
    client.engine.play("word " * 1000, "Yes.")
    first = client.ok(PATH, input="word " * 1000)
    for body in {"previous_response_id": first["id"]}, {"input": [reference(first["output"][0])]}:
        before = stored_bytes(database)
        client.ok(PATH, **{"input": "On", **body})
        assert 0 < stored_bytes(database) - before < 2000


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_that_has_no_room_says_so(keyed, streamed):
    client, _ = keyed
    body = {"input": "Hi", "metadata": {"large": "x" * 100_000}}
    if streamed:
        response = stream(client, **body)[-1]["response"]
    else:
        reply = client.post(PATH, **body)
        assert adjusted(reply) == ["store"]
        response = reply.json()
    assert (response["store"], status(client, response)) == (False, 404)
    assert response["store_error"]["code"] == "store_full"


def test_a_response_expires(gateway):
    client = gateway("v32", stored_responses_ttl=0.2)
    response = client.ok(PATH, input="Hi")
    assert response["store"] is True
    wait_for(lambda: status(client, response) == 404)


def test_a_chain_goes_on_without_a_deleted_link_and_what_came_before_it(gateway):
    client, strict = gateway("v32"), gateway("v32", strict=True)
    for each in client, strict:
        _, second, third = chain(each, "First", "Second", "Third")
        each.openai.responses.delete(second["id"])
        reply = each.post(PATH, input="Fourth", previous_response_id=third["id"])
        if each is client:
            assert adjusted(reply)[0] == "previous_response_id"
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "previous_response_id")
    shown = [text in prompt(client) for text in ("First", "Second", "Left out", "Third", "Fourth")]
    assert shown == [False, False, True, True, True]
    with pytest.raises(openai.NotFoundError, match="whole history"):
        strict.openai.responses.create(model=NAME, input="On", previous_response_id=second["id"])


def test_what_is_recalled_stays_within_the_limits_of_a_request(gateway):
    client = gateway("v32", "Yes.", max_messages=8, max_body_bytes=10_000)
    for texts in [f"Turn {n}." for n in range(5)], [f"Turn {n}." + " a" * 2000 for n in range(4)]:
        *_, last = chain(client, *texts)
        reply = client.post(PATH, input="On", previous_response_id=last["id"])
        assert adjusted(reply)[0] == "previous_response_id"
        assert [text in prompt(client) for text in texts[-3:]] == [False, True, True]
    [large] = client.http.get(f"{PATH}/{last['id']}/input_items?limit=1").json()["data"]
    error = client.post(PATH, input=[reference(large)] * 3).json()["error"]
    assert "--max-body-bytes" in error["message"]


def test_a_flag_turns_storing_off(gateway):
    client = gateway("v32", disable_stored_responses=True)
    for body, fields in ({}, []), ({"store": True}, ["store"]):
        reply = client.post(PATH, input="Hi", **body)
        assert adjusted(reply) == fields
        assert (reply.json()["store"], status(client, reply.json())) == (False, 404)
    error = client.post(PATH, input="On", previous_response_id=reply.json()["id"]).json()["error"]
    assert "--disable-stored-responses" in error["message"]


def test_a_batch_stores_nothing_and_says_so(tmp_path):
    bodies = [{"store": True}, {"previous_response_id": f"resp_{'0' * 24}"}]
    lines = [
        json.dumps({"custom_id": str(n), "url": PATH, "body": {"input": "Hi", **body}})
        for n, body in enumerate(bodies)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    engine = ScriptedEngine(PipelineSettings(model="m"), models.model("v32"))
    engine.play()
    run_batch(engine, source, target := tmp_path / "out.jsonl")
    served, chained = (json.loads(line)["response"] for line in target.read_text().splitlines())
    assert (served["body"]["store"], served["adjusted"]) == (False, ["store"])
    assert chained["status_code"] == 404
