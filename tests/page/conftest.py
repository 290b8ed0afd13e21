"""Chromium, and a page that fails its test on a script error or a request to another origin."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.page import Tab

expect.set_options(timeout=20_000)
# Playwright itself turns off background networking, updates, sync and metrics.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """For one module only: while Playwright runs, no other event loop can run in this thread."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH; scripts/install-browser installs it")
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path_factory.mktemp("home"))}
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=FLAGS, env=environment)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """`visit(client, view, **context_options)` opens the page in a new profile."""
    tabs = []

    def open_page(client, view="", **options):
        permissions = ["clipboard-read", "clipboard-write"]
        tabs.append(tab := Tab(browser.new_context(permissions=permissions, **options), client.url))
        tab.page.goto(f"{client.url}/ui#{view}")
        return tab

    yield open_page
    for tab in tabs:
        tab.page.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
