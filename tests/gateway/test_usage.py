import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.support.deployment import new_key, usage_of
from tests.support.gateway import NAME, in_thread
from tests.support.requests import user
from tokenway.core.errors import Unavailable


def test_usage_is_the_sum_of_the_replies_by_key_and_model(team):
    client, neighbour = team.add_key(new_key()), team.add_key(new_key())
    usages = [client.chat(n=2)["usage"], client.chunks(model="claude-x")[-1]["usage"]]
    client.ok("/v1/responses", model="other", input="Hi")
    client.ok("/v1/messages", model="other", messages=[user("Hi")], max_tokens=3)
    client.render()
    neighbour.chat()
    own = usage_of(client)
    assert own[client.name, NAME] == {
        "requests": 2,
        "input_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "cached_tokens": 4,
        "output_tokens": sum(usage["completion_tokens"] for usage in usages),
    }
    assert {pair: row["requests"] for pair, row in own.items()} == {
        (client.name, NAME): 2,
        (client.name, "other"): 2,
    }
    everyone = usage_of(team.admin)
    assert all(everyone[pair] == row for pair, row in (own | usage_of(neighbour)).items())
    assert (neighbour.name, NAME) in everyone


@pytest.mark.slow
def test_a_period_holds_what_ended_in_it(team):
    client, start = team.add_key(new_key()), time.time()
    client.chat()
    middle = int(time.time()) + 1
    time.sleep(middle - time.time() + 0.01)
    client.chat(model="other")
    end = time.time()

    def models_in(**period):
        return [model for _, model in usage_of(client, **period)]

    east = datetime.fromtimestamp(middle, timezone(timedelta(hours=2))).isoformat()
    plain = datetime.fromtimestamp(middle, UTC).isoformat().removesuffix("+00:00")
    for spelling in (middle, east, east.replace("+", " "), plain, plain + "Z"):
        assert (models_in(until=spelling), models_in(since=spelling)) == ([NAME], ["other"])
    assert models_in(since=start, until=end) == models_in(since="2020-01-01") == ["other", NAME]
    assert models_in(since=end + 1) == models_in(until=start - 1) == models_in(until=0) == []


def test_an_old_time_is_moved_to_its_hour_and_the_reply_says_so(team):
    series = 'tokenway_adjusted_requests_total{field="since"}'
    before = team.admin.metric(series)
    response = team.admin.http.get("/v1/usage?since=2020-01-01T10:30Z&until=2020-01-02T11:00Z")
    assert response.headers["x-tokenway-adjusted"] == "since"
    assert team.admin.metric(series) == before + 1
    assert (response.json()["since"], response.json()["until"]) == (1577872800, 1577962800)


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("since=yesterday", "since"),
        ("since=", "since"),
        ("since=-5", "since"),
        ("until=nan", "until"),
        ("until=1767225600000", "until"),
        ("until=0001-01-01T00:00%2B10:00", "until"),
        ("until=" + "9" * 5000, "until"),
        ("since=20&until=10", "since"),
        ("since=1&since=2", "since"),
        ("start_time=1", "start_time"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_period_is_refused_by_name(team, query, param):
    response = team.admin.http.get(f"/v1/usage?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_failure_counts_only_for_a_client_that_got_some_of_the_output():
    with in_thread("qwen") as client:
        client.engine.play(["One two", Unavailable("It broke.")])
        assert client.try_chat().status_code == 503
        assert usage_of(client) == {}
        assert "It broke." in client.try_chat(stream=True).text
        assert usage_of(client)["anonymous", NAME]["output_tokens"] == 2


def test_a_reply_that_outgrows_its_limit_counts():
    with in_thread("qwen", max_reply_bytes=100) as client:
        client.engine.play("word " * 50)
        assert "--max-reply-bytes" in client.try_chat().text
        assert usage_of(client)["anonymous", NAME]["output_tokens"] > 0


def test_embeddings_count_their_input():
    with in_thread("v32", runner="pooling") as client:
        tokens = client.ok("/v1/embeddings", input=["One", "Two three"])["usage"]["prompt_tokens"]
        assert list(usage_of(client)["anonymous", NAME].values()) == [1, tokens, 0, 0]
