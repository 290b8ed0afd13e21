import json

import datasets
import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.gateway import in_thread
from tests.support.page import MARKUP
from tests.support.requests import user
from tests.support.sessions import Episode, run_across, tell_policy, trained

pytestmark = pytest.mark.browser


@pytest.fixture
def client():
    with in_thread("qwen", record="sessions") as client:
        yield client


def branched(client):
    """Two calls that extend one another, and a third for which the second question is edited."""
    episode = Episode(client, "run:1+a")
    episode.messages = [user(MARKUP)]
    episode.ask("First answer.", top_logprobs=2)
    history = episode.messages[:-1]
    episode.messages = [*history, user("Tell me about cats")]
    episode.ask("Cats purr.")
    episode.messages = [*history, user("Tell me about dogs")]
    return episode.ask("Dogs bark.")


def exported(tab, button):
    with tab.page.expect_download() as download:
        tab.click(button)
    return download.value.path().read_text(encoding="utf-8").splitlines()


def test_the_list_is_searched_paged_and_exported(client, visit):
    tab = visit(client, "sessions")
    tab.sees(f"{client.url}/sessions/ID/v1")
    tab.click("Export these")
    expect(tab.role("alert")).to_have_text("There is no trajectory to export.")
    episodes = [Episode(client, f"run-{number:02}").ask() for number in range(52)]
    client.http.patch("/sessions/run-07", json={"reward": 1.0, "metadata": {"task": "a&b=c"}})
    tab.click("Refresh")
    links = tab.role("region", "Sessions").get_by_role("link")
    expect(links).to_have_count(50)
    tab.click("Show more")
    expect(links).to_have_text([episode.id for episode in reversed(episodes)])
    assert len(exported(tab, "Export these")) == 52

    tab.role("searchbox").fill("A&B=")
    expect(links).to_have_text(["run-07"])
    (line,) = exported(tab, "Export these")
    assert [json.loads(line)] == episodes[7].trajectories()
    assert '"reward":1.0' in line
    tab.role("searchbox").fill("no such thing")
    tab.sees("No session matches")


@pytest.mark.external
def test_a_large_export_loads_in_datasets(client, visit, tmp_path, monkeypatch):
    """It takes the types from the first 10 MB, in which the newest sessions have no reward."""
    Episode(client, "old").ask().patch(reward=1, rewards={"tests": 2}, metadata={"task": "é"})
    for id in "ab":
        client.ok(f"/sessions/{id}/v1/completions", prompt=[40_000] * 8000, n=64)
    tab = visit(client, "sessions")
    with tab.page.expect_download() as download:
        tab.click("Export these")
    tab.sees("trajectories: 129, sessions: 3")
    path = download.value.path()
    assert path.stat().st_size > 11 << 20
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = datasets.load_dataset("json", data_files=str(path), cache_dir=str(tmp_path))["train"]
    assert (len(rows), list(filter(None, rows["reward"]))) == (129, [1])


def test_the_search_and_the_place_outlast_back_and_a_reload(client, visit):
    def add(numbers):
        for number in numbers:
            Episode(client, f"run-{number}").patch(metadata={"path": "C:\\data"})

    def assert_is_back():
        expect(tab.role("searchbox")).to_have_value("c:\\DATA")
        expect(link).to_be_in_viewport()
        assert link.bounding_box()["y"] == pytest.approx(height, abs=2)

    add(range(90))
    Episode(client, "other").ask()
    tab = visit(client, "sessions")
    tab.sees("other")
    tab.role("searchbox").fill("c:\\DATA")
    expect(tab.role("link", "other")).to_be_hidden()
    tab.click("Show more")
    (link := tab.role("link", "run-20")).scroll_into_view_if_needed()
    height = link.bounding_box()["y"]
    link.click()
    tab.sees("No calls yet")
    add(range(90, 150))
    tab.page.go_back()
    assert_is_back()
    tab.page.reload()
    assert_is_back()
    link.click()
    tab.shown("h1 a").click()
    assert_is_back()
    tab.go("Status")
    tab.sees("Usage by key")
    tab.go("Sessions")
    assert_is_back()


def test_the_list_is_in_the_order_of_the_time_that_it_shows(client, visit):
    slow, quick = Episode(client, "slow"), Episode(client, "quick")
    run_across(slow, lambda: quick.patch(closed=True))
    slow.ask()
    tab = visit(client, "sessions")
    links = tab.role("region", "Sessions").get_by_role("link")
    expect(links).to_have_text(["quick", "slow"])
    expect(tab.shown("th[aria-sort=descending]")).to_have_text("Started")
    tab.role("combobox", "State").select_option("Open")
    expect(links).to_have_text(["slow"])


def test_long_names_hide_no_column_and_metadata_keeps_its_digits(client, visit):
    notes = {"group": "g" * 128, "reward": -1.23456e-300, "rewards": {"r" * 500: 1}}
    metadata = {"seed": 2**64 + 1, "deep": [1.0, 10**20 + 1], MARKUP: 'C:\\data "x"'}
    (episode := Episode(client, "x" * 128).ask()).patch(**notes, metadata=metadata)
    tab = visit(client, "sessions")
    for width in 1440, 1024, 390:
        tab.page.set_viewport_size({"width": width, "height": 800})
        for cell in tab.shown("td").first, tab.shown("td").last:
            expect(cell).to_be_in_viewport(ratio=1)
    tab.role("link", episode.id).click()
    shown = [f"seed {2**64 + 1}", f"deep [1.0,{10**20 + 1}]", f'{MARKUP} C:\\data "x"']
    expect(tab.fact("Metadata").locator("li")).to_have_text(shown)
    assert (tab.fits_its_window(), tab.has_no_markup()) == (True, True)


def test_a_retry_is_marked_only_where_it_differs(client, visit):
    episode = Episode(client)
    for answer in "Cats purr and sleep.", "Cats purr and play.", "Cats purr and play.":
        client.engine.play(answer)
        episode.post()
    tab = visit(client, f"sessions?id={episode.id}&call=1")
    expect(tab.role("region", "Divergence").locator(".diverged")).to_have_text([" sleep", " play"])
    outline = tab.role("navigation", "Calls")
    outline.get_by_role("link", name="Trajectory 1").click()
    tab.sees("tokens to train on")
    assert tab.tokens("diverged") == [" play"]
    outline.get_by_role("link", name="Call 2").click()
    tab.sees("No token differs from call 1")
    assert tab.tokens("diverged") == []


def test_rewards_and_each_tokens_version_are_shown(client, visit, monkeypatch):
    tell_policy(monkeypatch, client.engine, (None, "old"), (None, "old", "new"), (None, "new"))
    episode = Episode(client).ask("Yes").ask("One two")
    episode.patch("/calls/0", rewards={"format": 0.25})
    episode.patch(reward=0.75, rewards={"tests": 2})
    episode.ask("Later").patch(closed=True)
    tab = visit(client, f"sessions?id={episode.id}&trajectory=0")
    expect(tab.fact("Reward")).to_have_text(["0.75", "0.75"])
    expect(tab.fact("State")).to_contain_text("Closed")
    tab.sees("The first 2 of 3 calls")
    expect(tab.fact("Tokens by weights").locator("li")).to_have_text(["old × 3", "new × 2"])
    expect(tab.fact("Weight version")).to_have_text("old")
    tab.shown(".token-text").get_by_text("two").click()
    expect(tab.fact("Weight version")).to_have_text("new")
    outline = tab.role("navigation", "Calls")
    outline.get_by_role("link", name="Trajectory 1").click()
    tab.sees("No reward")
    assert tab.tokens("diverged") == []
    outline.get_by_role("link", name="Call 0").click()
    expect(tab.fact("Named rewards")).to_have_text(["tests 2", "format 0.25"])


def test_a_branch_shows_the_token_at_which_it_left(client, visit):
    episode = branched(client)
    place = episode.prompts[2].index(models.encode("qwen", " dogs")[0])
    tab = visit(client, "sessions")
    tab.sees(MARKUP)
    tab.role("link", episode.id).click()
    tab.sees(f"This prompt stops matching call 1 at token {place}")
    expect(tab.role("region", "Divergence").locator(".diverged")).to_have_text([" cats", " dogs"])
    expect(tab.fact("Position")).to_have_text(str(place))
    assert "".join(tab.tokens("replayed")) == "First answer.<|im_end|>"
    assert json.loads(tab.copied("Copy ids")) == episode.prompts[2] + episode.outputs[2]
    tab.page.locator("summary", has_text="Request").click()
    expect(tab.shown(".code")).to_contain_text("Tell me about dogs")
    assert json.loads(tab.shown(".code").text_content()) == episode.sent[2]
    assert tab.has_no_markup()

    outline = tab.role("navigation", "Calls")
    outline.get_by_role("link", name="Call 0").click()
    expect(tab.shown(".alternatives li")).to_have_count(2)
    outline.get_by_role("link", name="Trajectory 0").click()
    tab.page.reload()
    tab.sees(f"{len(trained(episode.trajectories()[0]))} tokens to train on")
    assert "".join(tab.tokens("sampled")) == "First answer.<|im_end|>Cats purr.<|im_end|>"
    assert list(map(json.loads, exported(tab, "Export"))) == episode.trajectories()
    tab.page.set_viewport_size({"width": 360, "height": 640})
    assert tab.fits_its_window()


def test_a_long_session_opens_at_its_last_call(client, visit):
    episode = Episode(client)
    for _ in range(30):
        episode.ask()
    tab = visit(client, f"sessions?id={episode.id}", viewport={"width": 1280, "height": 900})
    tab.sees("Extends call 28")
    links = tab.role("navigation", "Calls").get_by_role("link")
    expect(links.first).not_to_be_in_viewport()
    expect(links.last).to_be_in_viewport()


def test_a_second_choice_and_forced_tokens_are_shown_as_such(client, visit):
    episode = Episode(client)
    client.engine.play("Yes.", "No.", "<think>\nLet me think about it.", "Done.")
    episode.ask(n=2).ask(thinking_token_budget=2)
    tab = visit(client, f"sessions?id={episode.id}&call=1")
    tab.sees(f"the reply first differs at token {len(episode.prompts[0])}")
    tab.role("navigation", "Calls").get_by_role("link", name="Call 2").click()
    tab.sees("Extends call 0")
    assert "</think>" in tab.tokens("forced")


def test_a_session_is_deleted_only_once_that_is_confirmed(client, visit):
    episode = Episode(client).ask()
    tab = visit(client, f"sessions?id={episode.id}")
    tab.click("Delete")
    tab.page.keyboard.press("Enter")  # The focus starts on Close.
    tab.click("Refresh")
    tab.sees("Call 0")
    tab.click("Delete")
    tab.click("Delete the session")
    tab.sees("No sessions yet")
    tab.page.go_back()
    expect(tab.role("alert")).to_contain_text("session")


def test_ids_are_not_spelled_by_another_model_of_the_same_name(visit, tmp_path):
    options = {"record": "sessions", "store": f"sqlite:///{tmp_path}/store.db"}
    with in_thread("qwen", **options) as client:
        episode = Episode(client, "old").ask("Cats purr.")
    with in_thread("llama", **options) as client:
        tab = visit(client, "sessions")
        tab.role("link", "old").click()
        tab.sees("Its tokenizer is not served")
        tab.sees("".join(f"‹{id}›" for id in episode.outputs[0]))
