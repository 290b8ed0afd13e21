import asyncio
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.deployment import new_key, open_stream, usage_of
from tests.support.gateway import NAME, wait_for
from tests.support.requests import user
from tokenway.config.keys import Quota
from tokenway.gateway import quotas
from tokenway.http.json_response import rate_limit_headers
from tokenway.store.base import Reading
from tokenway.store.choose import create_store
from tokenway.store.ledger import Ledger

CHAT = {"model": NAME, "messages": [user("Hi")]}


@pytest.fixture(
    scope="module",
    params=["team_in_memory", pytest.param("team_with_file", marks=pytest.mark.slow)],
)
def team(request):
    """Only a store that others may share is asked about quotas."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def prompt_tokens(team):
    return len(team.admin.render()["token_ids"])


def remaining(response, unit):
    return int(response.headers[f"x-ratelimit-remaining-{unit}"])


def test_requests_are_counted_down_across_models_and_other_keys_go_on(team):
    client = team.add_key(new_key(requests_per_minute=3))
    responses = [client.try_chat(model=name) for name in (NAME, "other", NAME, "other")]
    assert [r.status_code for r in responses] == [200, 200, 200, 429]
    assert [remaining(r, "requests") for r in responses] == [2, 1, 0, 0]
    assert "x-ratelimit-limit-tokens" not in responses[0].headers
    unlimited = team.admin.try_chat().raise_for_status()
    assert not [name for name in unlimited.headers if "ratelimit" in name]


@pytest.mark.parametrize("quota", ["tokens_per_minute", "tokens_per_day"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_in_while_a_token_is_left(team, prompt_tokens, quota, stream):
    limit = 2 * (prompt_tokens + 5) + 1
    client = team.add_key(new_key(**{quota: limit}))
    *served, refused = (client.try_chat(max_tokens=5, stream=stream) for _ in range(4))
    assert [response.status_code for response in served] == [200] * 3
    assert [remaining(r, "tokens") for r in served] == [limit - prompt_tokens, 6, 0]
    assert refused.status_code == 429
    assert f"{limit} {quota.replace('_', ' ')}" in refused.json()["error"]["message"]
    wait = int(refused.headers["retry-after"])
    if quota == "tokens_per_day":
        assert (time.time() + wait + 60) % 86_400 < 120  # Midnight in UTC.
    else:
        assert 1 <= wait <= 60


def test_a_spent_key_gets_a_429_in_the_shape_of_each_protocol(team):
    client = team.add_key(new_key(requests_per_minute=1, tokens_per_day=1000))
    client.chat()
    sdk, other_sdk, responses = client.openai, client.anthropic, []
    for stream in (False, True):
        for create, body in (
            (sdk.chat.completions.create, CHAT | {"stream": stream}),
            (sdk.completions.create, {"model": NAME, "prompt": "Hi", "stream": stream}),
            (sdk.responses.create, {"model": NAME, "input": "Hi", "stream": stream}),
            (sdk.embeddings.create, {"model": "embed", "input": "Hi"}),
        ):
            with pytest.raises(openai.RateLimitError, match="1 requests per minute") as raised:
                create(**body)
            assert raised.value.code == "rate_limit_exceeded"
            responses.append(raised.value.response)
        with pytest.raises(anthropic.RateLimitError) as raised:
            other_sdk.messages.create(**CHAT, max_tokens=5, stream=stream)
        assert raised.value.body["error"]["type"] == "rate_limit_error"
        responses.append(raised.value.response)
    for headers in (response.headers for response in responses):
        assert 1 <= int(headers["retry-after"]) <= 60
        assert headers["x-ratelimit-limit-requests"] == "1"
        assert headers["x-ratelimit-limit-tokens"] == "1000"
        assert re.fullmatch(r"1m0s|\d\d?s", headers["x-ratelimit-reset-requests"])
    assert len({remaining(response, "tokens") for response in responses}) == 1
    assert client.render()["token_ids"]
    assert usage_of(client)[client.name, NAME]["requests"] == 1


@pytest.mark.parametrize("limit", [7, 150])
def test_requests_side_by_side_cannot_overrun_the_quota(team, limit):
    client = team.add_key(new_key(requests_per_minute=limit))
    with ThreadPoolExecutor(30) as pool:
        responses = pool.map(lambda _: client.try_chat(max_tokens=1), range(limit + 30))
        assert Counter(response.status_code for response in responses) == {200: limit, 429: 30}


@pytest.mark.parametrize("quota", ["tokens_per_minute", "tokens_per_day"])
@pytest.mark.parametrize("reply_limit", [{}, {"max_tokens": 100}, {"max_tokens": 50, "n": 2}])
def test_a_burst_passes_a_quota_by_one_request_at_most(team, replica, quota, reply_limit):
    client = team.add_key(new_key(**{quota: 1000}))
    replica.delay, replica.next_scripts = 0.002, ["word " * 200] * 80
    script = replica.script
    try:
        with ThreadPoolExecutor(40) as pool:
            responses = list(pool.map(lambda _: client.try_chat(**reply_limit), range(40)))
    finally:
        replica.next_scripts, replica.script = [], script
    used = [r.json()["usage"]["total_tokens"] for r in responses if r.status_code == 200]
    assert 0 < sum(used) <= 1000 + max(used)
    assert {response.status_code for response in responses} == {200, 429}


def test_what_a_request_holds_comes_back_when_it_ends(team, replica):
    client = team.add_key(new_key(tokens_per_day=1000))
    replica.delay = 0.5
    with open_stream(client):
        refused = client.try_chat()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "has requests running" in refused.text
    wait_for(lambda: team.logged("request", key=client.name, status=499))
    replica.delay = 0
    assert client.try_chat().status_code == 200


def test_a_minutes_quota_holds_only_what_a_minute_can_generate():
    minute, day = quotas.limits_of("web", Quota(tokens_per_minute=10**6, tokens_per_day=10**6))
    demand = quotas.Demand(10, [100_000, None, 5])
    assert (demand.held_of(minute), demand.held_of(day)) == (2 * 4096 + 5, 10**6)


def test_an_aborted_stream_counts_what_was_generated(team, replica, prompt_tokens):
    client = team.add_key(new_key(tokens_per_day=1000))
    replica.delay = 0.5
    with open_stream(client) as lines:
        next(line for line in lines if "two" in line)
    wait_for(lambda: team.logged("request", key=client.name, status=499))
    replica.delay, row = 0, usage_of(client)[client.name, NAME]
    assert (row["requests"], row["input_tokens"]) == (1, prompt_tokens)
    assert 2 <= row["output_tokens"] < len(replica.script)
    assert remaining(client.try_chat(), "tokens") == 1000 - 2 * prompt_tokens - row["output_tokens"]


def test_refused_and_failed_requests_cost_nothing(team, prompt_tokens):
    client = team.add_key(new_key(requests_per_minute=1, tokens_per_minute=prompt_tokens + 1))
    for body, status in (
        ({"n": 0}, 400),
        ({"model": "unknown"}, 404),
        ({"model": "private"}, 503),
        ({"model": "private", "stream": True}, 503),
    ):
        assert client.try_chat(**body).status_code == status
    assert client.post("/v1/embeddings", model="embed", input="Hi").status_code == 503
    assert usage_of(client) == {}
    assert remaining(client.try_chat().raise_for_status(), "tokens") == 1


def test_a_days_quota_starts_afresh_at_midnight(url, run, monkeypatch):
    limits, clock = quotas.limits_of("web", Quota(tokens_per_day=100)), time.time

    async def scenario():
        await (ledger := Ledger(create_store(url))).open()
        to_midnight = 86_400 - clock() % 86_400
        monkeypatch.setattr(time, "time", lambda: clock() + to_midnight - 2)
        spent = await ledger.count(quotas.charge(limits, quotas.Demand(100)))
        async with asyncio.timeout(30):
            while not (
                fresh := await ledger.count(quotas.charge(limits, quotas.Demand(30)))
            ).is_added:
                await asyncio.sleep(0.05)
        await ledger.close()
        return *spent.readings, *fresh.readings, time.time() % 86_400

    spent, fresh, time_of_day = run(scenario())
    assert (spent.value, fresh.value) == (100, 30)
    assert time_of_day < 60
    assert fresh.seconds_left > 86_400 - 60


def admission(quota, *readings, at=0):
    limits = quotas.limits_of("web", quota)
    return quotas.Admission(quotas.Demand(10), limits, [Reading(*r) for r in readings], at)


def test_nothing_is_given_back_to_a_later_minute():
    quota = Quota(requests_per_minute=5, tokens_per_day=100)
    refund = quotas.refund(admission(quota, (1, 60), (10, 3600), at=time.monotonic() - 61))
    assert [each[:2] for each in refund.increments] == [("tokens_per_day:web", -10)]


@pytest.mark.parametrize(
    ("this_minute", "today", "expected"),
    [
        (30, 920, ["100", "70", "1m0s"]),
        (10, 920, ["1000", "80", "1h1m1s"]),
        (150, 1000, ["1000", "0", "1h1m1s"]),
    ],
)
def test_the_headers_show_the_token_quota_with_less_left(this_minute, today, expected):
    quota = Quota(tokens_per_minute=100, tokens_per_day=1000)
    headers = rate_limit_headers(admission(quota, (this_minute, 59.2), (today, 3661)))
    assert list(headers.values()) == expected


@pytest.mark.parametrize(("today", "wait"), [(99, 30), (100, 3600)])
def test_a_refusal_says_when_every_spent_quota_has_started_afresh(today, wait):
    refused = admission(Quota(requests_per_minute=5, tokens_per_day=100), (5, 29.5), (today, 3600))
    assert quotas.OverQuota("web", refused).retry_after == wait
