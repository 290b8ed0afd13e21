"""What all views share, and the Status view."""

import pytest
from playwright.sync_api import expect

from tests.support.deployment import (
    ADMIN,
    Deployment,
    model_entry,
    new_key,
    open_stream,
    usage_of,
)
from tests.support.gateway import NAME, in_thread
from tests.support.page import MARKUP
from tests.support.replica import FakeReplica

pytestmark = pytest.mark.browser


def test_it_asks_for_a_key_until_one_is_accepted_and_can_forget_it(gateway, visit):
    tab = visit(gateway("qwen", api_key=("sk-secret", "sk-schlüssel-鍵")))
    expect(tab.page.get_by_label("API key")).to_be_focused()
    tab.page.keyboard.press("Escape")
    expect(tab.role("alert")).to_contain_text("Send a valid API key")
    tab.click("Retry")
    tab.give_key("sk-wrong")
    tab.sees("The server did not accept that key.")
    tab.give_key("sk-schlüssel-鍵")
    expect(tab.chat("Hi")).to_contain_text("Hello.")

    tab.page.reload()
    tab.sees("Hello.")
    assert "sk-" not in tab.page.evaluate("JSON.stringify([localStorage, document.cookie])")
    tab.page.evaluate("onpagehide = () => sessionStorage.setItem('late', 'note'); 0")
    tab.page.locator("#key").click()
    tab.click("Forget the key")
    expect(tab.page.get_by_label("API key")).to_be_visible()
    assert tab.stored() == '[{},{},""]'


def test_a_key_that_replaces_a_revoked_one_sees_nothing_of_it(visit, tmp_path):
    old, new = new_key(name="old"), new_key(name="new")
    with FakeReplica("qwen", "Private answer.") as replica:
        config = {"models": [model_entry(NAME, replica)], "keys": [old, new]}
        with Deployment(tmp_path / "team.yaml", config) as team:
            tab = visit(team.wait().admin, "tokens?private")
            tab.give_key(old["key"])
            tab.paste({"prompt": "Private prompt"})
            assert tab.page.url.endswith("?private")
            tab.go("Playground")
            tab.set_json("Other fields", {"logprobs": False, "user": "Private"})
            tab.chat("Private question")

            team.reload(keys=[ADMIN, new])
            tab.page.evaluate("dispatchEvent(new Event('focus'))")
            expect(tab.page.locator("#key")).to_have_text("Key refused")
            tab.say("Private follow-up")
            tab.give_key("sk-a-slip")
            tab.sees("The server did not accept that key.")
            tab.click("Close")
            expect(tab.shown(".turn").last).to_contain_text("Send a valid API key")
            tab.sees("Private answer.")

            tab.click("Key refused")
            tab.give_key(new["key"])
            expect(tab.page.locator("#key")).to_have_text("Key: new")
            tab.page.reload()
            tab.sees("Try a model")
            assert "Private" not in tab.stored() + tab.page.content()
            assert usage_of(team.client(new)) == {}


def test_the_policy_refuses_markup_inline_scripts_and_other_origins(gateway, visit):
    client = gateway("qwen")
    tab = visit(client)
    tab.sees("Try a model")
    attempts = [
        "document.body.innerHTML = '<b>'",
        "document.createElement('script').text = '1'",
        f"fetch('{gateway('llama').url}/live', {{mode: 'no-cors'}})",
    ]
    for attempt in attempts:
        assert tab.page.evaluate(
            f"async () => {{ try {{ await ({attempt}) }} catch {{ return true }} }}"
        )
    assert any("connect-src" in fault for fault in tab.faults)
    tab.faults.clear()


def test_it_works_behind_a_proxy_that_adds_a_prefix(gateway, visit):
    client = gateway("qwen")
    tab, outside = visit(client), []
    tab.sees("Try a model")

    def forward(route):
        before, found, path = route.request.url.partition("/team/llm")
        outside.extend([] if found else [before])
        route.fulfill(response=route.fetch(url=before + path))

    tab.page.route("**/*", forward)
    tab.page.goto(f"{client.url}/team/llm/ui")
    expect(tab.chat("Hi")).to_contain_text("Hello.")
    assert outside == []


def test_the_theme_follows_the_system_until_one_is_chosen(gateway, visit):
    tab = visit(gateway("qwen"), color_scheme="dark")
    body, dark, light = tab.page.locator("body"), "rgb(15, 17, 22)", "rgb(246, 247, 249)"
    expect(body).to_have_css("background-color", dark)
    tab.click("Theme: auto")
    tab.page.reload()
    expect(body).to_have_css("background-color", light)


def test_the_keyboard_reaches_every_view(gateway, visit):
    tab = visit(gateway("qwen"))
    tab.sees("Try a model")
    for text in ("Try a model", "See what the model sees", "Recording is off", "Usage by key"):
        tab.page.keyboard.press("Tab")
        tab.page.keyboard.press("Enter")
        tab.sees(text)
    tab.page.go_back()
    expect(tab.page).to_have_title("Sessions · tokenway")


def test_every_view_fits_a_narrow_window(gateway, visit):
    tab = visit(gateway("qwen", "x" * 300), viewport={"width": 360, "height": 640})
    tab.chat("y" * 300)
    expect(tab.role("textbox", "Temperature")).to_be_hidden()
    tab.click("Settings")
    expect(tab.role("textbox", "Temperature")).to_be_visible()
    assert tab.fits_its_window()
    tab.click("Settings")
    tab.click("Show tokens")
    expect(tab.shown(".token.selected")).to_be_in_viewport()
    assert tab.fits_its_window()
    tab.go("Status")
    tab.sees("Reasoning parser")
    assert tab.fits_its_window()


def test_status_says_when_a_model_or_the_server_is_down(visit):
    with in_thread("qwen") as client:
        tab = visit(client, "status")
        expect(tab.fact("Server")).to_have_text("Serving")
        tab.sees("No model runs on replicas.")
        client.engine.failure = "The engine has died."
        expect(tab.role("article", NAME)).to_contain_text("The engine has died.")
    expect(tab.role("alert").first).to_have_text("The server cannot be reached.")
    expect(tab.fact("Server")).to_have_text("Unknown")


def test_a_team_sees_its_own_models_replicas_load_and_usage(visit, tmp_path):
    key = new_key(name=MARKUP, models=[NAME], tokens_per_day=5000)
    with FakeReplica("qwen", "word " * 900) as first, FakeReplica("qwen", "Other.") as second:
        config = {"models": [model_entry(NAME, first), model_entry("other", second)], "keys": [key]}
        with Deployment(tmp_path / "team.yaml", config) as team:
            member = team.wait().client(key)
            member.chat(max_tokens=7)
            admin, own = visit(member, "status"), visit(member, "status")
            admin.give_key(ADMIN["key"])
            own.give_key(key["key"])
            expect(admin.shown(".model h3")).to_have_text([NAME, "other"])
            expect(own.shown(".model h3")).to_have_text([NAME])
            expect(own.fact("tool-call parser")).to_contain_text("hermes")
            expect(own.fact("Your tokens a day")).to_have_text("5,000")
            own.role("combobox", "Period").select_option("Last hour")
            row = [MARKUP, NAME, "1", str(len(member.render()["token_ids"])), "2", "7"]
            for tab in (admin, own):
                expect(tab.role("region", "Usage by key").locator("td")).to_have_text(row)
                assert tab.has_no_markup()

            first.delay, replicas = 0.1, own.role("region", "Replicas").locator("td")
            with open_stream(member):
                expect(replicas).to_have_text([first.url, NAME, "Healthy", "1"])
            expect(replicas).to_have_text([first.url, NAME, "Healthy", "0"])

            admin.go("Playground")
            admin.role("combobox", "Model").select_option("other")
            admin.set_json("Other fields", {"logprobs": False})  # These replicas have none.
            expect(admin.chat("Hi")).to_contain_text("Other.")
