"""Who sees a session, and how it is listed, annotated and deleted."""

from uuid import uuid4

import pytest

from tests.support.gateway import NAME, Client, wait_for
from tests.support.requests import user
from tests.support.sessions import Episode


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


def listed(client, **query):
    return client.http.get("/sessions", params=query).raise_for_status().json()


def ids_of(page):
    return [session["id"] for session in page["data"]]


def test_nothing_is_recorded_by_default(gateway):
    client = gateway("qwen")
    for response in Episode(client).post(), client.http.get("/sessions"):
        assert (response.status_code, response.json()["error"]["code"]) == (404, "recording_off")
    assert not client.engine.requests


def test_only_what_generates_under_a_session_is_recorded(client):
    before, episode = listed(client), Episode(client)
    assert "x-tokenway-session" not in client.try_chat().headers
    assert client.engine.requests[0].sampling.logprobs is None
    assert client.http.get(f"{episode.prefix}/v1/models").json()["data"][0]["id"] == NAME
    assert episode.post("/v1/messages/count_tokens").json()["input_tokens"] > 0
    assert episode.post(temperature=9).status_code == 400
    assert listed(client) == before
    assert episode.post().headers["x-tokenway-session"] == episode.id
    assert ids_of(listed(client))[0] == episode.id
    assert "/sessions/run" not in client.http.get("/metrics").text


def test_a_large_request_is_recorded_with_its_id(client):
    response = (episode := Episode(client)).post(user="x" * 40_000)
    assert episode.get()["calls"][0]["request_id"] == response.headers["x-request-id"]


def test_a_slash_after_the_route_does_not_redirect_out_of_the_session(client):
    episode = Episode(client)
    assert episode.post("/v1/chat/completions/").status_code == 200
    assert episode.chains() == [[0]]


@pytest.mark.parametrize(
    "id", ["", "a%20b", "a%0D%0Ab", "%C3%A9", "a" * 129, "%2E", "%2E%2E", "org/repo", "a%2Fb"]
)
def test_a_bad_id_is_refused_in_the_protocols_shape(client, id):
    response = client.post(f"/sessions/{id}/v1/messages", messages=[user("Hi")], max_tokens=5)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert "session's id" in response.text


@pytest.mark.parametrize(
    ("path", "status", "param"),
    [
        ("/sessions?limit=0", 400, "limit"),
        ("/sessions?limit=1&limit=2", 400, "limit"),
        ("/sessions?cursor=x", 400, "cursor"),
        ("/sessions?serach=x", 400, "serach"),
        ("/sessions/none", 404, "id"),
        ("/sessions/%00%FF/trajectories", 404, "id"),
        *((f"/sessions/ID/calls/{index}", 404, "index") for index in ("1", "-1", "x", "9" * 5000)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_query_names_its_cause(client, path, status, param):
    response = client.http.get(path.replace("ID", Episode(client).ask("One").id))
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_a_reward_and_metadata_are_merged_and_reach_every_trajectory(client):
    episode = Episode(client).ask("One", n=2)

    def patch(**body):
        reply = client.http.patch(episode.prefix, json=body).raise_for_status().json()
        return reply["reward"], reply["metadata"]

    assert patch(reward=1, metadata={"task": 7, "seed": 1}) == (1.0, {"task": 7, "seed": 1})
    assert patch(metadata={"seed": None, "tags": ["a"]}) == (1.0, {"task": 7, "tags": ["a"]})
    notes = [(each["reward"], each["metadata"]) for each in episode.trajectories()]
    assert notes == [(1.0, {"task": 7, "tags": ["a"]})] * 2
    assert patch(reward=None, metadata=None) == (None, {})


def test_named_rewards_and_a_group_reach_every_trajectory(client):
    episode = Episode(client).ask("One", n=2)
    client.http.patch(episode.prefix, json={"rewards": {"tests": 1, "style": 0.5}, "group": "g"})
    client.http.patch(episode.prefix, json={"rewards": {"style": None}})
    notes = [(each["rewards"], each["group"]) for each in episode.trajectories()]
    assert notes == [({"tests": 1.0}, "g")] * 2


@pytest.mark.parametrize(
    "body",
    [
        *(f'{{"reward": {value}}}' for value in ('"1"', "true", "NaN", "1e999", "9" * 400)),
        '{"rewards": 1}',
        '{"rewards": {"a": "1"}}',
        '{"points": 1}',
        '{"metadata": []}',
        '{"metadata": {"a": "' + "x" * 70_000 + '"}}',
        "[]",
    ],
    ids=lambda body: body[:24],
)
def test_bad_notes_change_nothing(client, body):
    episode = Episode(client).ask("One")
    before = episode.get()
    assert client.http.patch(episode.prefix, content=body).status_code == 400
    assert episode.get() == before


def test_sessions_are_searched_and_paged_from_the_newest(client):
    word = f"Wörd-{uuid4()}"
    episodes = [Episode(client) for _ in range(4)]
    episodes[0].messages = [user(f"A {word}")]
    episodes[1] = Episode(client, f"{word[2:]}-1")
    for episode in episodes:
        episode.ask("One")
    client.http.patch(episodes[3].prefix, json={"metadata": {"note": word}})
    assert ids_of(listed(client, search=word.upper())) == [episodes[3].id, episodes[0].id]
    first = listed(client, search=word[2:], limit=2)
    rest = listed(client, search=word[2:], limit=2, cursor=first["next_cursor"])
    assert ids_of(first) + ids_of(rest) == [episodes[index].id for index in (3, 1, 0)]
    assert (first["has_more"], rest["has_more"], rest["next_cursor"]) == (True, False, None)


@pytest.mark.parametrize("text", ["C:\\data", 'say "hi"', "a\tb\nc", "\x01", "größe/🙂", "\\u0041"])
def test_a_text_is_found_as_it_was_typed_wherever_it_stands(client, text):
    text += str(uuid4())
    metadata = [{"path": text}, {text: 1}, {"deep": [{"er": f"in {text}."}]}]
    episodes = [Episode(client) for _ in range(5)]
    episodes[0].patch(group=text)
    episodes[1].messages = [user(f"In {text}")]
    episodes[1].ask()
    for episode, each in zip(episodes[2:], metadata, strict=True):
        episode.patch(metadata=each)
    assert ids_of(listed(client, search=text.upper())) == [each.id for each in reversed(episodes)]


def test_metadata_keeps_every_digit_and_is_also_found_as_json(client):
    (episode := Episode(client)).patch(metadata={"seed": (seed := uuid4().int)})
    (found,) = listed(client, search=f'"seed":{seed}')["data"]
    assert (found["id"], found["metadata"]) == (episode.id, {"seed": seed})


def test_closed_sessions_can_be_listed_from_the_newest(client):
    group, episodes = str(uuid4()), [Episode(client).ask() for _ in range(3)]
    for index in 0, 2:
        episodes[index].patch(group=group, closed=True)
    episodes[1].patch(group=group)
    page = listed(client, group=group, closed=True, order="newest")
    assert (ids_of(page), page["next_cursor"]) == ([episodes[2].id, episodes[0].id], None)


def test_trajectories_are_paged_by_count_and_by_size(gateway):
    episode = Episode(gateway("qwen", record="sessions", max_reply_bytes=4000)).ask("One", n=5)
    for query, size in ({"limit": 1}, 1), ({}, 2):
        pages = [episode.get("/trajectories", **query)]
        while pages[-1]["has_more"] and len(pages) < 9:
            pages.append(episode.get("/trajectories", **query, cursor=pages[-1]["next_cursor"]))
        assert [each["index"] for page in pages for each in page["data"]] == [*range(5)]
        assert len(pages[0]["data"]) == size


def test_sessions_are_bounded_in_time_and_in_size(gateway):
    brief = Episode(gateway("qwen", record="sessions", record_ttl=0.2)).ask("One")
    wait_for(lambda: brief.client.status(brief.prefix) == 404)
    assert listed(brief.client)["data"] == []

    episode = Episode(gateway("qwen", record="sessions", max_session_bytes=4000)).ask("One")
    while episode.get()["bytes"] < 4000:
        episode.ask("More")
    refusal = episode.post()
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "session_full")


def test_a_key_without_a_name_is_no_admin(gateway):
    one = gateway("qwen", record="sessions", api_key=["one", "two"])
    episode = Episode(one).ask("One")
    assert Client(one.port, "two").status(episode.prefix) == 404
    assert Episode(Client(one.port, "wrong")).post().status_code == 401
