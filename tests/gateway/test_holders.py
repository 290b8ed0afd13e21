"""A key with a new secret keeps what it has. A new key with an old name gets none of it."""

from contextlib import contextmanager

import pytest
import yaml

from tests.support.deployment import ADMIN, new_key, usage_of
from tests.support.gateway import NAME, Client, in_thread
from tests.support.responses import PATH
from tests.support.sessions import Episode


@pytest.fixture
def start(url, tmp_path):
    """Starts a server with these secrets by name. It yields the admin, and a client for each."""

    @contextmanager
    def start(**secrets):
        keys = [ADMIN, *({"name": name, "key": secret} for name, secret in secrets.items())]
        (tmp_path / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
        with in_thread("qwen", tmp_path / "keys.yaml", store=url, record="sessions") as server:
            yield [Client(server.port, key["key"]) for key in keys]

    return start


def leave_traces(client):
    assert Episode(client, "run").post().status_code == 200
    return ["/sessions/run", f"{PATH}/{client.ok(PATH, input='Hi')['id']}"]


def statuses(client, paths):
    return list(map(client.status, paths))


def test_a_new_secret_keeps_a_keys_sessions_responses_and_usage(start):
    with start(ann="first") as (_, ann):
        paths = leave_traces(ann)
    with start(ann="second") as (admin, ann):
        assert statuses(ann, paths) == [200, 200]
        assert usage_of(ann)["ann", NAME]["requests"] == 2
        assert admin.http.delete(paths[1]).status_code == 404
    with start(ann="third", bob="first") as (_, ann, bob):
        assert statuses(bob, paths) == [404, 404]
        assert ann.http.delete(paths[1]).status_code == 200


def test_a_removed_keys_name_gives_a_new_key_nothing(start):
    with start(ann="first") as (_, ann):
        paths = leave_traces(ann)
    with start():
        pass
    with start(ann="second") as (admin, ann):
        assert (statuses(ann, paths), usage_of(ann)) == ([404, 404], {})
        assert ann.http.get("/sessions").json()["data"] == []
        assert ann.status("/sessions/run?key=ann%231") == 404
        Episode(ann, "run").post(n=2)
        listed = admin.http.get("/sessions").json()["data"]
        assert [(each["key"], each["call_count"]) for each in listed] == [("ann", 2), ("ann#1", 1)]
        assert [Episode(admin, "run").get(key=each["key"])["call_count"] for each in listed] == [
            2,
            1,
        ]
        assert usage_of(admin).keys() == {("ann", NAME), ("ann#1", NAME)}
    with start(ann="first") as (_, ann):
        assert statuses(ann, paths) == [200, 200]


def test_an_admin_can_delete_but_not_read_the_responses_of_a_key_that_is_gone(start):
    with start(ann="first") as (_, ann):
        _, path = leave_traces(ann)
    with start(bob="other") as (admin, bob):
        assert (admin.status(path), bob.http.delete(path).status_code) == (404, 404)
        assert [admin.http.delete(path).status_code for _ in range(2)] == [200, 404]


def test_a_secret_under_a_new_name_keeps_its_responses(start):
    with start(ann="first") as (_, ann):
        paths = leave_traces(ann)
    with start(anna="first") as (_, anna):
        assert statuses(anna, paths) == [404, 200]


def test_a_reload_tells_a_new_secret_from_a_new_key(team):
    others, key = team.config["keys"], new_key()
    path = f"{PATH}/{team.add_key(key).ok(PATH, input='Hi')['id']}"
    team.reload(keys=[*others, rotated := key | {"key": "sk-secret-rotated"}])
    assert team.client(rotated).status(path) == 200
    team.reload(keys=others)
    assert team.add_key(key | {"key": "sk-secret-of-a-stranger"}).status(path) == 404
