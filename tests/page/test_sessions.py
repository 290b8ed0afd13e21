import json

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.gateway import in_thread
from tests.support.page import MARKUP
from tests.support.requests import user
from tests.support.sessions import Episode, trained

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
    tab.sees(f"This prompt ends at token {len(episode.prompts[0])}, where call 0 went on")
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
