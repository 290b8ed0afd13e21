"""`GET /rewards`, which sums up a run by the version of the weights and by group."""

import random
import statistics
import sys
from collections import defaultdict

import pytest

from tests.compatibility.stores import team
from tests.support.gateway import NAME, in_thread
from tests.support.sessions import Episode, leave_after, rollout, tell_policy
from tests.support.valkey import ValkeyServer
from tokenway.sessions import rewards, stored, visible


@pytest.fixture
def client():
    with in_thread("qwen", record="sessions") as client:
        yield client


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.deploy)])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/store.db"
        return
    with ValkeyServer() as valkey:
        yield valkey.start().url


def summed(client, **query):
    return client.http.get("/rewards", params=query).raise_for_status().json()


def means(reply, by="version"):
    return {
        (series["of"], series["name"]): [(each[by], each["mean"]) for each in series[f"by_{by}"]]
        for series in reply["rewards"]
    }


def figures(values):
    own = {"mean": statistics.fmean(values), "deviation": statistics.pstdev(values)}
    return pytest.approx(own | {"count": len(values), "min": min(values), "max": max(values)})


def test_the_figures_are_those_of_the_rewards_that_were_given(store, monkeypatch):
    monkeypatch.setattr(visible, "_SESSIONS_PER_READ", 5)
    monkeypatch.setattr(stored, "_REWARD_BYTES_PER_READ", 1500)
    chance, given = random.Random(3), defaultdict(list)
    versions = ["default", "step-9", "step-10", "abc"]
    with in_thread("qwen", record="sessions", store=store) as client:
        for version in versions:
            for _ in range(5):
                group, (own, tests, call) = chance.choice("xyz"), (chance.random() for _ in "123")
                episode = rollout(client, version, reward=own, rewards={"t": tests}, group=group)
                episode.patch("/calls/0", reward=call)
                for place in version, group:
                    given["sessions", None, place].append(own)
                    given["sessions", "t", place].append(tests)
                    given["calls", None, place].append(call)
        reply = summed(client)
    found = {}
    for series in reply["rewards"]:
        assert [point["version"] for point in series["by_version"]] == versions
        assert series["count"] == reply["session_count"] == 20
        for each in series["by_version"] + series["by_group"]:
            place = each.pop("version", None) or each.pop("group")
            assert each.pop("model", NAME) == NAME
            found[series["of"], series["name"], place] = {n: each[n] for n in each.keys() - {"key"}}
    assert found == {name: figures(values) for name, values in given.items()}
    sizes = {each["group"]: each["sessions"] for each in reply["groups"]}
    assert sizes == {group: len(given["calls", None, group]) for group in "xyz"}
    assert reply["left_out"] == []


def test_a_key_sums_up_only_its_own_and_an_admin_keeps_their_groups_apart(store):
    with team(store, record="sessions") as clients:
        for name, reward in ("ann", 1), ("bob", 0):
            rollout(clients[name], "1", id="same", group="g").patch("/calls/0", reward=reward)
        assert means(summed(clients["ann"])) == {("calls", None): [("1", 1)]}
        assert summed(clients["ann"], key="bob")["session_count"] == 0
        assert means(summed(clients["ops"])) == {("calls", None): [("1", 0.5)]}
        assert means(summed(clients["ops"]), "group") == {("calls", None): [("g", 0), ("g", 1)]}
        assert summed(clients["ops"], key="bob") == summed(clients["bob"])


def test_a_reward_counts_once_for_the_last_weights_that_earned_it(client, monkeypatch):
    tell_policy(monkeypatch, client.engine, (None, "1"), (None, "1", "2"), (None, "2"), (None, "3"))
    episode = Episode(client).ask("One two").ask("Three four", n=2)
    episode.patch(reward=1)
    episode.ask("After the reward").patch(metadata={"task": 7})
    episode.patch("/calls/0", reward=0.25)
    assert means(summed(client)) == {("sessions", None): [("2", 1)], ("calls", None): [("1", 0.25)]}
    assert episode.get()["last_weight_versions"] == {NAME: "3"}
    episode.patch(reward=0.5)
    episode.patch("/calls/0", reward=None)
    assert means(summed(client)) == {("sessions", None): [("3", 0.5)]}
    client.http.delete(episode.prefix)
    assert summed(client)["rewards"] == []


def test_versions_are_in_the_order_of_their_sampling_whenever_they_are_rewarded(client):
    old, new = rollout(client, "b"), rollout(client, "a")
    new.patch(reward=2)
    old.patch(reward=1)
    rollout(client, "b", reward=3)  # As on a replica that was behind.
    assert means(summed(client)) == {("sessions", None): [("b", 2), ("a", 2)]}


def test_no_version_is_made_up(client):
    Episode(client).ask("Untold").patch(reward=1)
    (early := Episode(client)).patch(reward=5, group="g")
    rollout(client, "1", id=early.id)
    leave_after(left := rollout(client, "1"), "Never read")
    left.patch(reward=0)
    reply = summed(client)
    assert means(reply) == {("sessions", None): [(None, 1), ("1", 0)]}
    assert (reply["rewards"][0]["count"], reply["rewards"][0]["by_group"][0]["mean"]) == (3, 5)


def test_it_takes_the_filters_of_the_list(client):
    rollout(client, "1", reward=1, group="g", closed=True)
    rollout(client, "1", reward=2, group="g", metadata={"run": "second"})
    rollout(client, "1", reward=6)
    queries = [{}, {"group": "g"}, {"closed": True}, {"closed": False}, {"search": "SECOND"}]
    assert [summed(client, **query)["rewards"][0]["mean"] for query in queries] == [3, 1.5, 1, 4, 2]
    (group,) = summed(client)["groups"]
    assert (group["sessions"], group["closed"]) == (2, 1)


@pytest.mark.parametrize(
    ("values", "mean", "deviation"),
    [
        ([sys.float_info.max] * 3, sys.float_info.max, 0),
        ([sys.float_info.max, -sys.float_info.max], 0, sys.float_info.max),
        ([0.1] * 3, 0.1, 0),
        ([0, 0], 0, 0),
        ([1e9 + 1, 1e9 + 3], 1e9 + 2, 1),
    ],
)
def test_any_rewards_have_exact_figures(gateway, values, mean, deviation):
    client, group = gateway("qwen", record="sessions"), f"of {values}"
    for value in values:
        Episode(client).patch(reward=value, group=group)
    (series,) = summed(client, group=group)["rewards"]
    assert (series["mean"], series["deviation"]) == (mean, deviation)


def test_beyond_a_limit_it_keeps_the_newest_and_says_what_it_left_out(client, monkeypatch):
    for step in "1234":
        rollout(client, step, reward=1, rewards={step: 1}, group=step)
    monkeypatch.setattr(visible, "_SESSIONS_PER_READ", 1)
    monkeypatch.setattr(visible, "_MOST_TALLIED", 4)
    assert summed(client)["left_out"] == []
    monkeypatch.setattr(visible, "_MOST_TALLIED", 3)
    for limit in "_MOST_GROUPS", "_MOST_SERIES", "_MOST_VERSIONS":
        monkeypatch.setattr(rewards, limit, 2)
    reply = summed(client)
    assert reply["left_out"] == ["groups", "rewards", "sessions", "versions"]
    assert [group["group"] for group in reply["groups"]] == ["4", "3"]
    assert means(reply) == {("sessions", None): [("3", 1), ("4", 1)], ("sessions", "4"): [("4", 1)]}
