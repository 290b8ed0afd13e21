"""The Status view says what is so now, or that it does not know."""

import fcntl
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.support.gateway import NAME, in_thread, wait_for
from tests.support.replica import FakeReplica
from tests.support.vllm import Script, gateway_with_vllm, vllm_server
from tokenway.store import sqlite_database

pytestmark = pytest.mark.browser


def soon(tab, locator, text):
    """The page's clock jumps, so that the test need not wait for the next reading."""

    def has_it():
        tab.page.clock.set_system_time(tab.page.evaluate("Date.now()") / 1000 + 1)
        return text in "".join(locator.all_text_contents())

    wait_for(has_it, 60)


def test_a_gateway_that_hangs_is_not_shown_as_serving(visit):
    async def block_the_event_loop():
        assert goes_on.wait(120)
        return False

    goes_on = Event()
    with in_thread("qwen") as client:
        tab = visit(client, "status")
        expect(tab.fact("Server")).to_have_text("Serving")
        client.engine.holds_requests = block_the_event_loop
        soon(tab, tab.role("alert"), "The server does not answer.")
        expect(tab.shown(".badge")).to_have_text(["Unknown"] * 3)
        tab.sees("Not current. Last read")
        goes_on.set()
        expect(tab.shown(".badge")).to_have_text(["Serving", "Up", "Ready"])


def test_an_outage_of_the_store_shows_and_no_period_gets_anothers_figures(
    visit, tmp_path, monkeypatch
):
    monkeypatch.setattr(sqlite_database, "_BUSY_SECONDS", 0.1)
    with in_thread("qwen", record="all", store=f"sqlite:///{tmp_path}/store.db") as client:
        client.chat()
        tab = visit(client, "status")
        usage = tab.role("region", "Usage by key")
        expect(usage).to_contain_text(NAME)
        with (tmp_path / "store.db-lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            tab.role("combobox", "Period").select_option("Last hour")
            expect(usage).to_have_text("The usage of this period could not be read.")
            soon(tab, tab.fact("Server"), "Failing")
            tab.sees("Every request that generates fails")
        tab.page.reload()
        expect(tab.role("combobox", "Period")).to_have_value("3600")
        expect(usage).to_contain_text(NAME)


def watch_a_pause_and_a_death(tab, client, kill):
    state = tab.role("region", "Replicas").locator("[data-label=State]")
    expect(state).to_have_text("Healthy")
    client.http.post("/pause?mode=keep").raise_for_status()
    soon(tab, state, "Paused")
    expect(tab.fact("Server")).to_have_text("Paused")
    kill()
    soon(tab, state, "The replica cannot be reached")
    expect(tab.fact("Server")).to_have_text("Failing")


def test_a_replica_that_pauses_and_dies(visit):
    with FakeReplica("qwen") as replica:
        replica.weight_version = "step-7"
        options = {"upstream": [replica.url], "engine_control": True, "health_interval": 0.1}
        with in_thread("qwen", **options) as client:
            tab = visit(client, "status")
            tab.sees("step-7")
            watch_a_pause_and_a_death(tab, client, replica.stop)


@pytest.mark.external
@pytest.mark.timeout(600)
def test_a_real_vllm_replica_that_pauses_and_dies(visit):
    family, variables = "deepseek-v3.2", {"VLLM_SERVER_DEV_MODE": "1"}
    (script := Script()).play()
    with vllm_server(family, script, "--max-model-len", 4096, environment=variables) as replica:
        options = {"upstream": [replica.wait().client.url], "engine_control": True}
        with in_thread(family, health_interval=0.3, **options) as client:
            watch_a_pause_and_a_death(visit(client, "status"), client, replica.kill)


@pytest.mark.external
@pytest.mark.timeout(600)
def test_vllm_in_process_is_shown_as_paused_until_it_is_resumed(visit):
    (script := Script()).play()
    flags = ("--engine-control", "--max-model-len", 4096)
    with gateway_with_vllm("deepseek-v3.2", script, *flags) as gateway:
        tab = visit(client := gateway.wait().client, "status")
        for route, state in ("/pause?mode=keep", "Paused"), ("/resume", "Serving"):
            client.http.post(route).raise_for_status()
            expect(tab.fact("Server")).to_have_text(state)
