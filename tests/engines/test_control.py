"""`--engine-control` in front of replicas that can be made to fail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import permutations
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support import models
from tests.support.checkpoints import SHAPES, checkpoint, model_with_weights
from tests.support.gateway import NAME, NO_TLS, in_thread, serve, wait_for
from tests.support.replica import FakeReplica
from tests.support.replies import joined
from tests.support.requests import user
from tokenway.engines.control import CHANGING_ROUTES, READING_ROUTES
from tokenway.engines.replicas.versions import Versions

WEIGHTS = f"/v1/models/{NAME}/weights"
SCRIPT = " ".join(map(str, range(60)))
NCCL = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "packed": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with_weights("v32", tmp_path_factory.mktemp("control") / "model")


def gateway_for(model, replicas, **options):
    options = {"health_interval": 0.1, "health_timeout": 1, "engine_control": True} | options
    return in_thread("v32", model=model, upstream=[r.url for r in replicas], **options)


@contextmanager
def fleet(model, count=2, **options):
    """The replicas come in the order of their names, which is that of their ranks."""
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(FakeReplica("v32", SCRIPT, root=model)) for _ in range(count)
        ]
        for replica in replicas:
            replica.weight_version = "default"
        client = stack.enter_context(gateway_for(model, replicas, **options))
        yield client, *sorted(replicas, key=lambda replica: replica.url)


def load(client, path, version="v1"):
    return client.http.post(WEIGHTS, json={"path": str(path), "version": version})


def versions_served(client):
    """Of so many conversations that every replica in rotation gets some."""
    replies = (
        client.chat(messages=[user(f"{n}")], max_tokens=1, return_token_ids=True) for n in range(24)
    )
    return {reply["choices"][0]["weight_versions"][0]["version"] for reply in replies}


def in_rotation(client):
    (served,) = client.http.get("/status").json()["models"]
    return {each["url"] for each in served["replicas"] if each["healthy"]}


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_without_the_flag_the_routes_are_not_found(gateway):
    client = gateway("v32")
    for route in (*CHANGING_ROUTES, "/abort_requests", WEIGHTS):
        assert "--engine-control" in error_of(client.http.post(route, json={}), 404)
    for route in READING_ROUTES:
        assert "--engine-control" in error_of(client.http.get(route), 404)


def test_only_an_admin_may_control(model, tmp_path):
    keys = [{"name": "trainer", "key": "a" * 20, "admin": True}, {"name": "agent", "key": "b" * 20}]
    (config := tmp_path / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
    with fleet(model, 1, config=config) as (client, replica):
        for route in (*CHANGING_ROUTES, "/abort_requests", WEIGHTS):
            assert client.http.post(route).status_code == 401
            assert "admin" in error_of(
                client.http.post(route, headers={"x-api-key": "b" * 20}), 403
            )
        assert client.http.get("/server_info", headers={"x-api-key": "b" * 20}).status_code == 403
        assert not replica.commands
        with_key = client.url.replace("//", f"//trainer:{'a' * 20}@")
        assert httpx.post(f"{with_key}/pause", verify=NO_TLS).status_code == 200
        assert replica.pause == "abort"


def test_without_keys_a_web_page_may_not_control(model):
    with fleet(model, 1) as (client, replica):
        response = client.http.post("/pause", headers={"origin": "https://example.com"})
        assert "browser" in error_of(response, 403)
        assert not replica.commands


def test_without_keys_beyond_loopback_the_flag_stops_the_start():
    flags = ("--engine", "none", "--engine-control", "--host", "0.0.0.0")
    with serve(models.SMOL, *flags) as gateway:
        assert gateway.popen.wait(60) != 0
        assert "anyone who reaches 0.0.0.0 could replace the weights" in gateway.log


def test_a_command_reaches_every_replica_and_has_one_reply(model):
    with fleet(model) as (client, one, two):
        assert client.http.post(f"/models/{NAME}/pause?mode=keep").status_code == 200
        assert (one.pause, two.pause) == ("keep", "keep")
        assert client.http.get("/is_paused").json()["is_paused"] is True
        two.pause = None
        assert client.http.get("/is_paused").json() == {
            "is_paused": False,
            "replicas": {one.url: {"is_paused": True}, two.url: {"is_paused": False}},
        }


@pytest.mark.parametrize("fault", ["error", "gone", "no routes"])
def test_a_failure_on_one_replica_is_reported_by_name(model, fault):
    with fleet(model) as (client, one, two):
        two.failing_routes = {"/reset_prefix_cache"} if fault == "error" else set()
        two.is_dead = fault == "gone"
        two.weight_version = None if fault == "no routes" else "default"
        message = error_of(client.http.post("/reset_prefix_cache"), 502)
        cause = {
            "error": "No luck",
            "gone": "The replica cannot",
            "no routes": "The replica has no",
        }
        assert f"{two.url}: {cause[fault]}" in message
        assert f"It succeeded on {one.url}." in message


def test_requests_wait_for_a_resume_that_a_full_server_still_takes(model):
    with fleet(model, 1, max_concurrent_requests=1) as (client, _), ThreadPoolExecutor() as threads:
        client.ok("/pause")
        reply = threads.submit(client.chat)
        wait_for(lambda: client.server.active.states)
        assert client.try_chat().status_code == 429
        client.ok("/resume")
        assert reply.result()["choices"][0]["message"]["content"] == SCRIPT


def test_an_admin_can_abort_one_request_or_all(model):
    with fleet(model, 1) as (client, replica), ThreadPoolExecutor() as threads:
        replica.delay = 1

        def ask(id):
            body, headers = {"messages": [user("Hi")]}, {"x-request-id": id}
            return client.http.post("/v1/chat/completions", json=body, headers=headers)

        first, second = (threads.submit(ask, id) for id in "ab")
        wait_for(lambda: len(replica.requests) == 2)
        assert client.ok("/abort_requests", request_ids=["a"])["aborted"] == 1
        assert "aborted" in error_of(first.result(), 409)
        assert not second.done()
        assert client.ok("/abort_requests")["aborted"] == 1
        assert second.result().status_code == 409


def test_a_new_adapter_is_served_at_once_and_takes_no_models_name(model):
    with fleet(model, health_interval=60) as (client, *replicas):
        assert client.post("/v1/load_lora_adapter", lora_name="a", lora_path="/a").text == "Success"
        assert [replica.adapters for replica in replicas] == [["a"], ["a"]]
        assert client.chat(model="a")["model"] == "a"
        response = client.post("/v1/load_lora_adapter", lora_name=NAME, lora_path="/a")
        assert "another model" in error_of(response, 400)
        assert "lora_path" in error_of(client.post("/v1/load_lora_adapter", lora_name="b"), 400)


def test_a_checkpoint_reaches_every_replica_and_cuts_no_stream(model, tmp_path):
    with fleet(model) as (client, *replicas), ThreadPoolExecutor() as threads:
        for replica in replicas:
            replica.delay = 0.005
        stream = threads.submit(client.chunks)
        wait_for(lambda: any(replica.requests for replica in replicas))
        reply = load(client, path := checkpoint(tmp_path)).json()
        assert reply == {"model": NAME, "version": "v1", "replicas": [r.url for r in replicas]}
        assert joined(stream.result())["choices"][0]["content"] == SCRIPT
        for replica in replicas:
            routes = [route for route, _ in replica.commands]
            assert routes[:2] == ["/pause?mode=keep&clear_cache=true", "/collective_rpc"]
            assert (replica.weights_path, replica.pause) == (path, None)
        assert versions_served(client) == {"v1"}
        assert client.http.get("/weight_info").json()["weight_version"] == "v1"


def test_engines_that_an_admin_has_paused_stay_so(model, tmp_path):
    with fleet(model, 1) as (client, replica):
        client.ok("/pause")
        assert load(client, checkpoint(tmp_path)).status_code == 200
        assert replica.pause


def cut_short(folder):
    file = Path(checkpoint(folder), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-4])
    return folder


def test_a_checkpoint_that_does_not_fit_touches_no_replica(model, tmp_path):
    norm = "model.norm.weight"
    causes = {
        tmp_path / "absent": "sees no folder",
        tmp_path: "holds no .safetensors",
        cut_short(tmp_path / "cut"): "cannot be read",
        checkpoint(tmp_path / "wide", SHAPES | {norm: (5,)}): f"{norm} has the shape [5], not [4]",
        checkpoint(tmp_path / "half", {norm: (4,)}): "lacks model.embed_tokens.weight",
        checkpoint(tmp_path / "more", SHAPES | {"value_head": (1,)}): "no tensor value_head",
        "a\0b": "path",
    }
    with fleet(model, 1) as (client, replica):
        for path, cause in causes.items():
            assert cause in error_of(load(client, path), 400)
        assert "reserved" in error_of(load(client, model, "default"), 400)
        assert not replica.commands


def test_what_the_first_replica_cannot_load_leaves_the_old_weights_serving(model, tmp_path):
    with fleet(model) as (client, one, two):
        one.unreadable = {path := checkpoint(tmp_path)}
        message = error_of(load(client, path), 502)
        assert f"{one.url} did not load" in message
        assert (one.weights_path, one.pause, two.commands) == (model, None, [])
        assert in_rotation(client) == {one.url, two.url}
        assert versions_served(client) == {"default"}


def test_a_replica_with_half_a_checkpoint_stays_out_until_it_has_a_whole_one(model, tmp_path):
    with fleet(model) as (client, one, two):
        one.failing_routes = {"/collective_rpc"}
        assert "could not get its old weights back" in error_of(load(client, model), 502)
        assert (in_rotation(client), one.pause) == ({two.url}, "abort")
        one.failing_routes = set()
        assert load(client, checkpoint(tmp_path)).status_code == 200
        assert (in_rotation(client), one.pause) == ({one.url, two.url}, None)


@pytest.mark.parametrize("missing", [0, 1])
def test_a_replica_that_missed_an_update_stays_out_until_it_has_caught_up(model, tmp_path, missing):
    with fleet(model) as (client, *replicas):
        away, path = replicas[missing], checkpoint(tmp_path)
        away.is_dead = True
        assert away.url in error_of(load(client, path), 502)
        away.is_dead = False
        assert versions_served(client) == {"v1"}
        wait_for(lambda: len(in_rotation(client)) == 2)
        assert (away.weights_path, away.weight_version) == (path, "v1")


def test_a_restarted_replica_does_not_catch_up_from_a_folder_that_has_changed(model, tmp_path):
    with fleet(model) as (client, one, two):
        load(client, checkpoint(tmp_path)).raise_for_status()
        checkpoint(tmp_path, {"another": (1,)})
        two.commands, two.weight_version = [], "default"
        wait_for(lambda: in_rotation(client) == {one.url})
        assert versions_served(client) == {"v1"}
        one.weight_version = "default"
        wait_for(lambda: client.status("/health") == 503)
        assert "the current ones are 'v1'" in error_of(client.try_chat(), 503)
        assert not two.commands


def test_another_gateway_and_a_new_one_know_the_current_version_too(model):
    with fleet(model, 3) as (client, *replicas), gateway_for(model, replicas) as other:
        client.ok("/update_weight_version", new_version="step-9")
        wait_for(lambda: other.http.get("/weight_info").json()["weight_version"] == "step-9")
        replicas[0].failing_routes = {"/finish_weight_update"}
        assert replicas[0].url in error_of(client.post("/finish_weight_update"), 502)
        current = replicas[1].weight_version
        assert current == replicas[2].weight_version != "step-9"
        wait_for(lambda: versions_served(other) == {current})
        with gateway_for(model, replicas) as new:
            assert versions_served(new) == {current}


@pytest.mark.parametrize("order", [*permutations(range(3))], ids=str)
def test_two_updates_between_two_checks_end_at_the_version_that_most_replicas_have(order):
    versions, told, now = Versions(), ["default"] * 3, ["missed the second", "later", "later"]
    for replica in order:
        told[replica] = now[replica]
        versions.note_change("default", now[replica], is_served=versions.current in told)
        versions.guess(told)
    assert versions.current == "later"


def test_a_replica_that_was_behind_sets_no_version():
    versions = Versions()
    versions.guess(["default", "step-9", "step-10"])
    assert versions.current == "step-10"
    assert versions.note_change("step-10", "step-12", is_served=True)
    assert not versions.note_change("step-9", "step-11", is_served=True)
    assert not versions.note_change("default", "step-9", is_served=False)
    assert not versions.note_change("step-12", "default", is_served=False)
    versions.guess(["step-11", "step-11", "step-12"])
    assert versions.current == "step-12"
    assert versions.note_change("step-12", "step-10", is_served=True)
    assert versions.note_change("default", "step-13", is_served=False)


def test_each_replicas_workers_get_their_own_ranks_and_parts(model):
    with fleet(model, 3) as (client, *replicas):
        for replica, workers in zip(replicas, (2, 1, 4), strict=True):
            replica.workers = workers
        assert client.http.get("/get_world_size").json()["world_size"] == 7
        client.ok("/init_weight_transfer_engine", init_info=NCCL | {"world_size": 8})
        assert [replica.commands[-1][1] for replica in replicas] == [
            {"init_info": NCCL | {"world_size": 8, "rank_offset": offset}} for offset in (1, 3, 4)
        ]
        client.ok("/update_weights", update_info=[{"part": n} for n in range(7)])
        parts = [[each["part"] for each in r.commands[-1][1]["update_info"]] for r in replicas]
        assert parts == [[0, 1], [2], [3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [(NCCL | {"world_size": 2}, "have 2 workers"), ({}, "Only a plain NCCL broadcast")],
)
def test_a_transfer_that_cannot_be_shared_out_is_refused(model, setup, cause):
    with fleet(model) as (client, one, _):
        assert cause in error_of(client.post("/init_weight_transfer_engine", init_info=setup), 400)
        assert not one.commands
