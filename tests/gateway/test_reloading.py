import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from tests.support.deployment import (
    ADMIN,
    PATIENCE,
    Deployment,
    model_entry,
    new_key,
    open_stream,
    usage_of,
)
from tests.support.gateway import NAME, free_port, wait_for
from tests.support.replica import FakeReplica
from tests.support.replies import joined
from tokenway.config.sources import Sources
from tokenway.gateway.gateway import open_gateway
from tokenway.http import reloading
from tokenway.http.request import ActiveRequests

FAILED = "the reload failed"
ASKED = 12
"""With so many connections, each of two workers all but surely gets one."""


class SlowToCheck(FakeReplica):
    """A gateway's first check of it takes longer than a start waits."""

    _first_answer = None

    async def _models(self, request):
        self._first_answer = self._first_answer or asyncio.create_task(asyncio.sleep(4))
        await asyncio.shield(self._first_answer)
        return await super()._models(request)


@pytest.fixture(
    scope="module",
    params=[1, pytest.param(2, marks=pytest.mark.slow)],
    ids=["one process", "two workers"],
)
def served(request, tmp_path_factory, shared_replica):
    config = {"workers": request.param, "models": [model_entry(NAME, shared_replica)]}
    with Deployment(tmp_path_factory.mktemp("reloads") / "team.yaml", config) as deployment:
        yield deployment.wait()


def statuses(client, **body):
    return {client.try_chat(max_tokens=1, **body).status_code for _ in range(ASKED)}


def text_of(chunks):
    return joined(chunks)["choices"][0]["content"]


@contextmanager
def under_load(client):
    """Yields the texts of streams that follow each other until the block ends. None may fail."""
    texts, is_over = [], threading.Event()

    def load():
        for _ in range(2000):
            if not is_over.wait(0.02):
                texts.append(text_of(client.chunks()))

    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load) for _ in range(3)]
        try:
            yield texts
        finally:
            is_over.set()
            for each in loads:
                each.result()


def test_sighup_reloads_a_file_that_has_not_changed(served):
    done = 'tokenway_reloads_total{result="done"}'
    before = served.admin.metric(done)
    with served.until_logged("reloaded"):
        served.hang_up()
    wait_for(lambda: served.admin.metric(done) == before + served.workers)
    assert 'result="failed"' in served.admin.http.get("/metrics").text


@pytest.mark.slow
def test_a_change_is_found_however_the_file_is_written(served, tmp_path):
    def in_place(text):
        served.path.write_text(text)

    def as_kubernetes_does(text):
        """The file is a link into a linked folder, and only that link is replaced."""
        (version := tmp_path / f"version-{len(text)}").mkdir()
        (version / "team.yaml").write_text(text)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "data")
        if not served.path.is_symlink():
            (link := served.path.with_name("link")).symlink_to(tmp_path / "data/team.yaml")
            link.replace(served.path)

    for write in (in_place, served.write, as_kubernetes_does, as_kubernetes_does):
        served.config["keys"].append(entry := new_key())
        with served.until_logged("reloaded"):
            write(yaml.safe_dump(served.config))
        assert statuses(served.client(entry)) == {200}


def test_keys_are_rotated_in_their_own_files(served, tmp_path):
    files = named, unnamed = tmp_path / "named", tmp_path / "unnamed"
    for file in files:
        file.write_text(f"old-{file.name}")
    served.reload(keys=[ADMIN, {"name": "web", "key_file": str(named)}], api_key_file=str(unnamed))
    del served.config["api_key_file"]
    for file in files:
        with served.until_logged("reloaded"):
            file.write_text(f"new-{file.name}")
        for age, status in (("old", 401), ("new", 200)):
            assert statuses(served.client({"name": "", "key": f"{age}-{file.name}"})) == {status}


def test_a_quota_holds_across_workers_and_reloads_and_belongs_to_the_name(served):
    client = served.add_key(entry := new_key(requests_per_minute=9))
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda _: client.try_chat(max_tokens=1), range(24)))
    assert sorted(response.status_code for response in responses) == [200] * 9 + [429] * 15
    rotated = entry | {"key": "sk-rotated", "requests_per_minute": 10}
    served.reload(keys=[ADMIN, rotated])
    client = served.client(rotated)
    assert [client.try_chat().status_code for _ in range(3)] == [200, 429, 429]
    wait_for(lambda: usage_of(client)[client.name, NAME]["requests"] == 10)


@pytest.mark.slow
def test_keys_defaults_and_replicas_change_under_load_with_no_error(served, replica):
    with SlowToCheck("qwen", "From the new replica") as new, under_load(served.admin) as texts:
        before = wait_for(lambda: texts, PATIENCE)[0]
        served.add_key(new_key())
        defaults = {"override_generation_config": {"temperature": 0.25}}
        served.reload(models=[model_entry(NAME, replica, **defaults)])
        wait_for(lambda: replica.requests[-1]["sampling_params"]["temperature"] == 0.25, PATIENCE)
        served.reload(models=[model_entry(NAME, new), model_entry("added", replica)])
        wait_for(lambda: "From the new replica" in texts, PATIENCE)
        assert statuses(served.admin, model="added") == {200}
        served.reload(models=[model_entry(NAME, replica)])
        wait_for(lambda: texts[-6:] == [before] * 6, PATIENCE)
    assert set(texts) == {before, "From the new replica"}


def test_streams_outlive_their_key_their_model_and_their_replica(served, replica):
    with FakeReplica("qwen", "It goes on to its end") as old:
        served.reload(models=[model_entry(NAME, old), model_entry("removed", old)])
        client = served.add_key(new_key())
        client.chat(model="removed")
        old.delay = 0.1
        with open_stream(client) as moved, open_stream(client, model="removed") as removed:
            old.pause = "keep"
            served.reload(keys=[ADMIN], models=[model_entry(NAME, replica)])
            assert (statuses(client), statuses(served.admin, model="removed")) == ({401}, {404})
            old.pause = None
            for lines in (moved, removed):
                chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
                assert text_of(chunks) == "It goes on to its end"

        def is_forgotten():
            pages = "".join(served.admin.http.get("/metrics").text for _ in range(ASKED))
            assert replica.url in pages
            return "removed" not in pages and old.url not in pages

        wait_for(is_forgotten, PATIENCE)
    wait_for(lambda: usage_of(served.admin)[client.name, "removed"]["requests"] == 2)


def test_a_bad_file_is_reported_and_the_old_one_stays(served, replica, tmp_path):
    def changed(**changes):
        config = served.config | {"keys": [ADMIN, newcomer]} | changes
        return yaml.safe_dump({name: value for name, value in config.items() if value})

    newcomer, good = new_key(), model_entry(NAME, replica)
    bad_key = {"name": "web", "key": "sk-secret", "tokens_per_day": "many"}
    failures = served.admin.metric('tokenway_reloads_total{result="failed"}')
    cases = {
        changed(keys=[ADMIN, newcomer, bad_key]): "keys[2] (web): `tokens_per_day`",
        changed(models=[good, model_entry("b", model=str(tmp_path / "none"))]): "model 'b'",
        changed(keys=None): "anyone would be served",
        "keys: [{key: sk-secret": "line 1",
    }
    for text, cause in cases.items():
        with served.until_logged(FAILED):
            served.write(text)
        assert cause in served.logged(FAILED, level="error")[-1]["message"]
        assert (statuses(served.admin), statuses(served.client(newcomer))) == ({200}, {401})
    failures += len(cases) * served.workers
    assert served.admin.metric('tokenway_reloads_total{result="failed"}') == failures
    assert "sk-secret" not in served.process.log
    assert statuses(served.add_key(newcomer)) == {200}


def test_what_needs_a_restart_is_said_and_the_rest_is_applied(served, replica):
    models = [model_entry(NAME, replica), model_entry("local", engine="transformers")]
    served.reload(models=models, max_n=1, keys=[ADMIN, entry := new_key()])
    assert served.logged("the new `max_n` needs a restart", level="warning")
    assert served.logged("local needs a restart", level="warning")
    client = served.client(entry)
    assert (statuses(client, n=2), statuses(client, model="local")) == ({200}, {404})
    del served.config["max_n"]


def test_health_fails_only_when_no_model_can_be_served(served, replica):
    dead = model_entry("dead", replica) | {"upstream": [f"http://127.0.0.1:{free_port()}"]}
    served.reload(models=[model_entry(NAME, replica), dead])
    admin, series = served.admin, "tokenway_model_available"
    assert (statuses(admin), statuses(admin, model="dead")) == ({200}, {503})
    assert admin.status("/health") == 200
    wait_for(lambda: f'{series}{{model="dead"}} 0.0' in admin.http.get("/metrics").text)
    assert admin.metric(f'{series}{{model="{NAME}"}}') == 1
    served.reload(models=[dead])
    assert (admin.status("/health"), admin.status("/live")) == (503, 200)
    served.reload(models=[model_entry(NAME, replica)])
    assert admin.status("/health") == 200


def test_a_reload_that_lacked_a_secret_is_tried_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reloading, "_RETRY_SECONDS", 0)
    path, secret = tmp_path / "team.yaml", tmp_path / "secret"
    path.write_text(yaml.safe_dump(content := {"models": [model_entry()]}))
    config = (sources := Sources(path=path)).load()
    path.write_text(yaml.safe_dump(content | {"keys": [{"name": "web", "key_file": str(secret)}]}))

    async def run():
        async with open_gateway(config) as gateway, asyncio.timeout(PATIENCE):
            reloader = reloading.Reloader(sources, config, gateway, ActiveRequests())
            task = asyncio.create_task(reloader.run(asyncio.Event()))
            while FAILED not in caplog.text:
                await asyncio.sleep(0.02)
            secret.write_text("sk-late")
            while not gateway.callers:
                await asyncio.sleep(0.02)
            task.cancel()
            return gateway.callers.identify([b"sk-late"]).name

    assert asyncio.run(run()) == "web"
