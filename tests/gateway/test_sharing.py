"""Quotas, usage and responses beyond one process: across restarts, and gateways on Valkey."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import (
    PATIENCE,
    Deployment,
    model_entry,
    new_key,
    open_stream,
    usage_of,
)
from tests.support.gateway import NAME, wait_for
from tests.support.responses import PATH, adjusted, stream
from tests.support.valkey import PASSWORD, ValkeyServer

DOWN = "the store is down, so quotas apply per process"


@pytest.mark.slow
def test_a_file_keeps_all_through_a_kill_and_is_not_taken_when_spoilt(tmp_path, replica):
    key, file = new_key(tokens_per_day=1), tmp_path / "store.db"
    config = {"store": f"sqlite:///{file}", "models": [model_entry(NAME, replica)], "keys": [key]}
    with Deployment(tmp_path / "team.yaml", config) as first:
        first.wait().client(key).chat()
        stored = first.admin.ok(PATH, input="Hi")
        usage = usage_of(first.admin)
    with Deployment(tmp_path / "team.yaml", config) as second:
        assert second.wait().client(key).try_chat().status_code == 429
        assert usage_of(second.admin) == usage != {}
        assert second.admin.http.get(f"{PATH}/{stored['id']}").json() == stored
        second.process.popen.terminate()
        assert second.process.popen.wait(PATIENCE) == 0
    file.write_text("Not a database. " * 100)
    with Deployment(tmp_path / "team.yaml", config) as third:
        assert third.process.popen.wait(PATIENCE) == 1
        cause = (
            f"Cannot use {file} as the store: file is not a database. Give --store another place."
        )
        assert third.process.log == f"tokenway: {cause}\n"


class Pair:
    """Two gateways on one Valkey."""

    def __init__(self, valkey, *gateways):
        self.valkey, self.gateways = valkey, gateways

    def add_key(self, **quota):
        entry = new_key(**quota)
        return [gateway.add_key(entry) for gateway in self.gateways]

    def states(self):
        return [g.admin.metric('tokenway_store_up{kind="valkey"}') for g in self.gateways]

    def recover(self):
        self.valkey.start()
        wait_for(lambda: self.states() == [1, 1], PATIENCE)


@pytest.fixture(scope="module")
def started_without_valkey(tmp_path_factory, shared_replica):
    folder = tmp_path_factory.mktemp("pair")
    config = {"log_level": "debug", "models": [model_entry(NAME, shared_replica)]}
    with (
        ValkeyServer() as valkey,
        Deployment(folder / "first.yaml", config | {"store": valkey.url}) as first,
        Deployment(folder / "second.yaml", config, "--store", valkey.url) as second,
    ):
        pair = Pair(valkey, first.wait(), second.wait())
        pair.at_start = pair.states(), first.admin.try_chat().status_code, first.logged(DOWN)
        yield pair


@pytest.fixture
def pair(started_without_valkey):
    started_without_valkey.recover()
    return started_without_valkey


def statuses(*clients):
    return [client.try_chat(max_tokens=1).status_code for client in clients]


def wait_for_requests(client, count):
    def has_all():
        is_up = client.status("/v1/usage") == 200
        return is_up and usage_of(client).get((client.name, NAME), {}).get("requests") == count

    wait_for(has_all, PATIENCE)


@pytest.mark.deploy
def test_a_gateway_starts_without_valkey_and_joins_it_later(pair):
    states, status, lines = pair.at_start
    assert (states, status, len(lines)) == ([0, 0], 200, 1)
    assert all(gateway.logged("the store is back") for gateway in pair.gateways)


@pytest.mark.deploy
def test_quotas_and_usage_hold_across_gateways(pair):
    clients = pair.add_key(requests_per_minute=11)
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda client: client.try_chat(max_tokens=1), clients * 16)
        assert Counter(response.status_code for response in responses) == {200: 11, 429: 21}
    wait_for_requests(clients[0], 11)
    one, other = pair.add_key(tokens_per_day=len(clients[0].render()["token_ids"]) + 1)
    assert statuses(one, other) == [200, 429]


@pytest.mark.deploy
def test_when_valkey_is_killed_generation_goes_on_with_limits_per_process(pair, replica):
    one, other = pair.add_key(requests_per_minute=3)
    first, second = pair.gateways
    replica.delay = 0.05
    with ThreadPoolExecutor(1) as pool, first.until_logged(DOWN), second.until_logged(DOWN):
        sent = len(replica.requests)
        chunks = pool.submit(one.chunks)
        wait_for(lambda: len(replica.requests) > sent, PATIENCE)
        pair.valkey.kill()
        assert chunks.result()[-1]["usage"]["completion_tokens"] == len(replica.script)
        assert statuses(one, one, one) == [200, 200, 429]
        assert statuses(other, other, other, other) == [200, 200, 200, 429]
    assert pair.states() == [0, 0]
    assert first.admin.status("/health") == 200
    refusal = one.http.get("/v1/usage")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "store_unavailable")
    assert str(pair.valkey.port) not in refusal.text

    pair.recover()
    assert statuses(one, other) == [429, 429]
    wait_for(lambda: usage_of(one)[one.name, NAME]["requests"] >= 5, PATIENCE)
    assert statuses(*pair.add_key(requests_per_minute=1)) == [200, 429]
    for gateway in pair.gateways:
        assert PASSWORD not in gateway.process.log + gateway.admin.http.get("/metrics").text


@pytest.mark.deploy
def test_a_frozen_valkey_holds_nobody_up_and_misses_no_usage(pair):
    one, other = pair.add_key(requests_per_minute=20)
    assert statuses(one) == [200]
    with pair.valkey.frozen(), pair.gateways[0].until_logged(DOWN):
        assert statuses(*[one] * 20) == [200] * 19 + [429]
        assert pair.states()[0] == 0
    pair.recover()
    wait_for_requests(other, 20)
    assert statuses(other) == [429]


@pytest.mark.deploy
def test_a_stall_of_valkey_charges_no_token_twice(pair):
    one, other = pair.add_key(tokens_per_day=1000)
    used = [one.chat(max_tokens=5)["usage"]]
    with pair.valkey.frozen(), pair.gateways[0].until_logged(DOWN):
        used += [one.chat(max_tokens=5)["usage"] for _ in range(2)]
    pair.recover()
    wait_for_requests(other, 3)
    left = int(other.try_chat(max_tokens=5).headers["x-ratelimit-remaining-tokens"])
    assert 1000 - left == sum(each["total_tokens"] for each in used) + used[0]["prompt_tokens"]


@pytest.mark.deploy
def test_a_request_that_runs_on_one_gateway_counts_on_the_other(pair, replica):
    one, other = pair.add_key(tokens_per_day=1000)
    replica.delay = 0.5
    with open_stream(one):
        assert statuses(other) == [429]
    replica.delay = 0
    wait_for(lambda: statuses(other) == [200])


@pytest.mark.deploy
def test_each_turn_of_a_chain_can_go_to_another_gateway(pair):
    clients, previous, sizes = pair.add_key(), None, []
    for client in clients * 2:
        response = stream(client, previous_response_id=previous)[-1]["response"]
        previous = response["id"]
        sizes.append(response["usage"]["input_tokens"])
    assert sizes == sorted(set(sizes))
    path = f"{PATH}/{previous}"
    assert pair.gateways[0].admin.status(path) == 404
    assert clients[0].http.delete(path).status_code == 200
    assert clients[1].status(path) == 404


@pytest.mark.deploy
def test_without_valkey_a_response_is_made_and_says_that_it_is_not_stored(pair):
    client, _ = pair.add_key()
    first = client.ok(PATH, input="Hi")
    with pair.gateways[0].until_logged(DOWN):
        pair.valkey.kill()
        reply = client.post(PATH, input="Hi")
    assert (adjusted(reply), reply.json()["store"]) == (["store"], False)
    assert adjusted(client.post(PATH, input="Hi", stream=True)) == ["store"]
    history = [{"id": first["output"][0]["id"]}, {"role": "user", "content": "On"}]
    assert adjusted(client.post(PATH, input=history, store=False))[0] == "input[0]"
    chained = client.post(PATH, input="On", previous_response_id=first["id"])
    assert (chained.status_code, client.status(f"{PATH}/{first['id']}")) == (503, 503)
    assert str(pair.valkey.port) not in chained.text
