"""The rewards of the Sessions view: the plot and the groups."""

import pytest
from playwright.sync_api import expect

from tests.compatibility.stores import team
from tests.support.page import MARKUP
from tests.support.sessions import Episode, rollout

pytestmark = pytest.mark.browser


@pytest.fixture
def clients():
    with team("memory", record="sessions") as clients:
        yield clients


def heights(tab):
    """Of the plot's dots, from 0 for the lowest to 1 for the highest."""
    tops = [float(dot.get_attribute("cy")) for dot in tab.page.locator(".plot .dot").all()]
    return [(max(tops) - top) / (max(tops) - min(tops)) for top in tops]


def test_a_key_sees_its_own_run_as_a_plot_and_by_group(clients, visit):
    ann = clients["ann"]
    tab = visit(ann, "sessions?show=rewards")
    tab.give_key(ann.key)
    tab.sees("No sessions yet")
    for version, rewards in {"default": (0, 2), MARKUP: (1, 3), "step-2": (5, 5)}.items():
        for reward in rewards:
            rollout(ann, version, reward=reward, rewards={"tests": -reward}, group=f"at {version}")
    Episode(ann).ask().patch(reward=3)
    rollout(clients["bob"], "step-2", reward=100, group="at step-2")
    tab.click("Refresh")
    readout = tab.shown(".plot figcaption")
    expect(readout.locator("> *")).to_have_text(
        ["step-2", "mean 5", "deviation 0", "range 5", "rewards 2"]
    )
    expect(tab.page.locator(".plot .dot")).to_have_count(3)
    assert heights(tab) == pytest.approx([0, 0.25, 1])
    tab.sees("Not in the plot: 1 reward")
    tab.shown(".plot svg").press("ArrowLeft")
    expect(readout).to_contain_text(f"{MARKUP}mean 2")
    tab.page.locator(".plot .dot").first.hover(force=True)
    expect(readout).to_contain_text("defaultmean 1")
    groups = tab.role("region", "Groups")
    expect(groups.locator("[data-label=Mean]")).to_have_text(["5", "2", "1"])
    expect(groups.locator("[data-label=Range]")).to_have_text(["All the same", "1 to 3", "0 to 2"])
    assert tab.has_no_markup()

    tab.role("combobox", "Reward").select_option("tests, of sessions")
    tab.role("link", "at default").click()
    expect(tab.role("region", "Sessions").locator("strong")).to_have_text(["2", "0"])
    tab.page.go_back()
    tab.page.reload()
    expect(groups.locator("[data-label=Mean]")).to_have_text(["-5", "-2", "-1"])
    tab.page.set_viewport_size({"width": 390, "height": 800})
    assert tab.fits_its_window()

    tab.role("searchbox").fill("at step")
    tab.role("link", "at step-2").click()
    expect(tab.role("region", "Sessions").locator("strong")).to_have_count(2)
    tab.page.locator("#key").click()
    tab.click("Forget the key")
    tab.give_key(clients["bob"].key)
    tab.sees("As of")
    tab.page.go_back()
    expect(tab.role("region", "Sessions").locator("strong")).to_have_text(["100"])
    expect(tab.role("searchbox")).to_have_value("")
    assert "step" not in tab.page.url + tab.page.evaluate("JSON.stringify(sessionStorage)")


@pytest.mark.parametrize("rewards", [[1], [-1.7e308, 1.7e308], [5e-324, 0], [1e9, 1e9 + 1]])
def test_any_rewards_are_drawn_inside_the_plot(gateway, visit, rewards):
    client, group = gateway("qwen", record="sessions"), f"plot of {rewards}".replace("+", "")
    for step, reward in enumerate(rewards):
        rollout(client, f"step-{step}", reward=reward, group=group)
    tab = visit(client, f"sessions?show=rewards&group={group}")
    expect(tab.page.locator(".plot .dot")).to_have_count(len(rewards))
    frame = tab.shown(".plot svg").bounding_box()
    for part in tab.page.locator(".plot :is(.dot, text)").all():
        box = part.bounding_box()
        assert frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"]
        assert frame["y"] <= box["y"] <= frame["y"] + frame["height"] - box["height"]
