"""Rewards of calls, closing a session, and fetching those that were closed since the last time."""

import time
from functools import partial

import pytest

from tests.support.gateway import Client, events_of, in_thread
from tests.support.requests import user
from tests.support.sessions import Episode, Trainer, leave_after, run_across

ROUTES = {
    "/v1/chat/completions": {},
    "/v1/messages": {"max_tokens": 9},
    "/v1/responses": {},
    "/v1/completions": {"prompt": "Hi"},
}


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


def rewards_of(episode):
    return [(row["reward"], row["rewards"]) for row in episode.get("/trajectories")["data"]]


def test_each_choice_has_its_own_reward_or_else_the_sessions(client):
    episode = Episode(client).ask("One", n=3)
    episode.patch(reward=0.5, rewards={"style": 1})
    told = episode.patch("/calls/1", reward=0, rewards={"tests": 2, "gone": 1})
    assert (told["index"], told["reward"], told["rewards"]) == (1, 0, {"tests": 2, "gone": 1})
    episode.patch("/calls/1", rewards={"gone": None})
    episode.patch("/calls/2", reward=-1)
    assert rewards_of(episode) == [(0.5, {"style": 1}), (0, {"tests": 2}), (-1, {"style": 1})]
    session = episode.get()
    assert [(call["choice"], call["reward"]) for call in session["calls"]] == [
        (0, None),
        (1, 0),
        (2, -1),
    ]
    assert session["has_call_rewards"]
    for index in 1, 2:
        episode.patch(f"/calls/{index}", reward=None, rewards=None)
    assert rewards_of(episode) == [(0.5, {"style": 1})] * 3
    assert not episode.get()["has_call_rewards"]


def test_a_trajectory_has_its_last_calls_reward_and_shows_each_calls(client):
    episode = Episode(client).ask("One").ask("Two")
    episode.patch("/calls/0", reward=1)
    assert rewards_of(episode) == [(None, {})]
    episode.patch("/calls/1", reward=2)
    leave_after(episode, "Half an")
    (row,) = episode.get("/trajectories")["data"]
    assert ([call["reward"] for call in row["calls"]], row["reward"]) == ([1, 2, None], 2)


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("ID/calls/1", {"reward": 1}, 404, "index"),
        ("ID/calls/x", {"reward": 1}, 404, "index"),
        ("none/calls/0", {"reward": 1}, 404, "id"),
        ("ID/calls/0", {"reward": "1"}, 400, "reward"),
        ("ID/calls/0", {"closed": True}, 400, "closed"),
        ("ID/calls/0", {"rewards": {"x" * 70_000: 1}}, 400, "rewards"),
        ("ID", {"closed": "yes"}, 400, "closed"),
        ("ID", {"closed": True, "metadata": {"a": "x" * 70_000}}, 400, "metadata"),
        ("a%20b", {"reward": 1}, 400, "id"),
        ("none?key=nobody", {"reward": 1}, 404, "id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_change_names_its_cause_and_changes_nothing(client, path, body, status, param):
    episode = Episode(client).ask("One")
    before = episode.get(), client.http.get("/sessions").json()
    response = client.http.patch(f"/sessions/{path.replace('ID', episode.id)}", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert (episode.get(), client.http.get("/sessions").json()) == before


def test_the_rewards_of_a_sessions_calls_have_a_limit(client):
    episode, large = Episode(client).ask("One", n=17), {"rewards": {"x" * 65_000: 1}}
    for index in range(16):
        episode.patch(f"/calls/{index}", **large)
    assert "1048576 bytes" in client.http.patch(f"{episode.prefix}/calls/16", json=large).text


def test_a_session_can_be_annotated_before_its_first_call(client):
    episode = Episode(client)
    made = episode.patch(group="task-7", metadata={"seed": 1})
    assert (made["call_count"], made["closed"], episode.trajectories()) == (0, False, [])
    assert "no calls yet" in client.http.get(f"{episode.prefix}/calls/0").text
    (row,) = episode.ask("One").ask("Two").trajectories()
    assert (row["group"], row["metadata"]) == ("task-7", {"seed": 1})
    session = episode.get()
    assert session["created_at"] == made["created_at"]
    assert session["preview"] == episode.messages[0]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_closed_session_refuses_calls_before_the_engine_works(client, route):
    episode = Episode(client).ask("One")
    assert episode.patch(reward=1, closed=True)["closed"]
    client.engine.play()
    for stream in False, True:
        response = episode.post(route, stream=stream, **ROUTES[route])
        assert (response.status_code, "session is closed" in response.text) == (400, True)
    assert (client.engine.requests, episode.chains()) == ([], [[0]])


def test_a_closed_session_stays_so_and_can_still_be_rendered_and_rewarded(client):
    closed_at = (episode := Episode(client).ask("One")).patch(closed=True)["closed_at"]
    refusal = client.http.patch(episode.prefix, json={"closed": False, "reward": 5})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "session_closed")
    assert episode.post("/v1/chat/completions/render").json()["replayed_tokens"] > 0
    assert episode.patch(closed=True, reward=1)["closed_at"] == closed_at
    assert rewards_of(episode) == [(1, {})]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_runs_as_its_session_is_closed_does_not_succeed(client, route, stream):
    episode = Episode(client).ask("One")
    close = partial(episode.patch, reward=1, closed=True)
    response = run_across(episode, close, route, stream=stream, **ROUTES[route])
    assert response.status_code == (200 if stream else 400)
    assert "closed while the call ran" in str(events_of(response)[-1] if stream else response.text)
    assert (episode.chains(), rewards_of(episode)) == ([[0]], [(1, {})])


def test_a_conversation_whose_session_is_closed_goes_on_in_a_new_one(gateway):
    client = gateway("qwen", record="all")
    episode = Episode(client, is_named=False).ask("One")
    first = episode.patch(closed=True)["id"]
    second = episode.ask("Two").id
    assert (episode.get()["parent_session"], episode.get()["call_count"]) == (first, 1)
    assert run_across(episode, partial(episode.patch, closed=True)).status_code == 200
    newest, closed = client.http.get("/sessions?limit=2").json()["data"]
    assert (newest["parent_session"], newest["call_count"], closed["call_count"]) == (second, 1, 1)


def test_a_cursor_gives_each_closed_session_once_in_the_order_of_closing(client):
    (trainer := Trainer(client, limit=2)).fetch()
    early, *episodes, never = (Episode(client).ask("One") for _ in range(6))
    assert trainer.fetch() == []
    for episode in reversed(episodes):
        episode.patch(closed=True)
    client.http.delete(episodes.pop(1).prefix)
    assert trainer.fetch() == [episode.id for episode in reversed(episodes)]
    episodes[0].patch(closed=True, reward=1)
    assert trainer.fetch() == trainer.fetch() == []
    for episode in episodes:
        client.http.delete(episode.prefix)
    early.patch(closed=True)
    assert trainer.fetch() == [early.id]
    still_open = client.http.get("/sessions", params={"closed": False, "limit": 1000}).json()
    assert {early.id, never.id} & {each["id"] for each in still_open["data"]} == {never.id}


def test_sessions_are_listed_by_their_group(client):
    episodes = [Episode(client) for _ in range(3)]
    for episode, suffix in zip(episodes, ("", "0", ""), strict=True):
        episode.patch(group=episodes[0].id + suffix, closed=True)
    wanted = [episodes[0].id, episodes[2].id]
    assert Trainer(client, group=episodes[0].id, limit=1).fetch() == wanted
    listed = client.http.get("/sessions", params={"group": episodes[0].id}).json()["data"]
    assert [session["id"] for session in listed] == wanted[::-1]


def test_a_key_fetches_only_its_own_closed_sessions(gateway):
    one = gateway("qwen", record="sessions", api_key=["one", "two"])
    two = Client(one.port, "two")
    trainers = [Trainer(one), Trainer(two)]
    key = Episode(one, "ones").patch(closed=True)["key"]
    Episode(two, "twos").patch(closed=True)
    assert [trainer.fetch() for trainer in trainers] == [["ones"], ["twos"]]
    assert Trainer(two, key=key).fetch() == []
    assert two.http.patch("/sessions/new", params={"key": key}, json={"reward": 1}).is_error
    assert Episode(two, "ones").post(messages=[user("Hi")]).status_code == 200


def test_a_cursor_misses_nothing_when_the_clock_goes_back_or_the_store_starts_empty(monkeypatch):
    with in_thread("qwen", record="sessions") as client:
        trainer = Trainer(client)
        for id in "ab":
            Episode(client, id).patch(closed=True)
        assert trainer.fetch() == ["a", "b"]
        for id in "ab":
            client.http.delete(f"/sessions/{id}")
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1e9)
            Episode(client, "c").patch(closed=True)
            assert trainer.fetch() == ["c"]
    with in_thread("qwen", record="sessions") as trainer.client:
        Episode(trainer.client, "d").patch(closed=True)
        assert trainer.fetch() == ["d"]
