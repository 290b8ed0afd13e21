"""The page, where the server is not at the root of a plain HTTP address."""

import pytest
from playwright.sync_api import expect

from tests.support.certificates import tls_options
from tests.support.gateway import in_thread

pytestmark = pytest.mark.browser


def test_every_view_works_under_a_root_path_and_tls(visit, tmp_path):
    with in_thread("qwen", root_path="/team/llm", record="all", **tls_options(tmp_path)) as client:
        client.url += "/team/llm"  # A request to anywhere else fails the test.
        tab = visit(client, ignore_https_errors=True)
        expect(tab.chat("Count the herons.")).to_contain_text("Hello.")
        tab.go("Sessions")
        tab.sees("Count the herons.")
        tab.go("Tokens")
        tab.paste({"messages": [{"role": "user", "content": "Hi"}]})
        expect(tab.shown(".viewer")).to_contain_text("Hi")
        tab.go("Status")
        tab.sees("test-model")
        tab.page.goto(f"{client.url}/ui/")
        expect(tab.role("textbox", "Message")).to_be_visible()
        tab.page.close()
