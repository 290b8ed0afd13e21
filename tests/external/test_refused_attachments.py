"""Claude Code joins a refused message to the next one, and must still get on. It needs npm."""

import pytest

from tests.external.test_claude_code import CONTEXT, KEY, claude  # noqa: F401
from tests.support import vision

pytestmark = pytest.mark.external


def test_claude_code_takes_out_an_image_that_is_refused(gateway, claude, served, tmp_path):  # noqa: F811
    (tmp_path / "chart.png").write_bytes(vision.picture("red"))
    scripts = "Hm.</think>I cannot see it.", "Hm.</think>Hi."
    client = gateway("v32", *scripts, api_key=[KEY], max_model_len=CONTEXT)

    assert claude(client, "What is in @chart.png ?") == "I cannot see it."
    assert "Image removed" in client.engine.prompts[0]
    assert claude(client, "Say hi.", "--continue") == "Hi."
    assert [status for status, _ in served()] == [400, 200, 200]
