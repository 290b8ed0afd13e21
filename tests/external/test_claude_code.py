"""The real Claude Code against a gateway. It needs npm."""

import json

import pytest

from tests.support import vision
from tests.support.gateway import NAME
from tests.support.outside import PLATFORM, check, clean_environment, from_npm, long_file
from tests.support.pdfs import pdf
from tests.support.requests import dsml, hermes

pytestmark = pytest.mark.external

VERSION = "2.1.358"
KEY = "claude-key"
CONTEXT = 131072


@pytest.fixture
def claude(tmp_path):
    """`claude(client, prompt, *flags)` runs one turn in `tmp_path`, and returns its answer."""
    modules = from_npm("claude-code", {"@anthropic-ai/claude-code": VERSION})
    program = modules / f"@anthropic-ai/claude-code-{PLATFORM}" / "claude"
    with clean_environment(
        ANTHROPIC_AUTH_TOKEN=KEY,
        ANTHROPIC_MODEL=NAME,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": NAME for size in ("OPUS", "SONNET", "HAIKU")},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL="1",
        CLAUDE_CODE_MAX_RETRIES="0",
    ) as environment:
        environment["CLAUDE_CODE_TMPDIR"] = environment["XDG_RUNTIME_DIR"] = environment["TMPDIR"]

        def run(client, prompt, *flags):
            done = check(
                *(program, "--print", prompt, "--output-format", "json"),
                *("--max-turns", 5, *flags),
                cwd=tmp_path,
                env=environment | {"ANTHROPIC_BASE_URL": client.url},
                timeout=120,
            )
            return json.loads(done.stdout)["result"]

        yield run


def test_claude_code_reads_an_image_and_a_pdf_and_goes_on(gateway, claude, served, tmp_path):
    (tmp_path / "chart.png").write_bytes(vision.picture("red"))
    (tmp_path / "tides.pdf").write_bytes(pdf("High tide at nine"))
    look = "First the chart.</think>" + dsml("Read", file_path=str(tmp_path / "chart.png"))
    read = "Now the table.</think>" + dsml("Read", file_path=str(tmp_path / "tides.pdf"))
    scripts = look, read, "Now I know.</think>At nine.", "Six hours on.</think>At three."
    client = gateway("v32", *scripts, api_key=[KEY], max_model_len=CONTEXT)

    assert claude(client, "When is high tide?") == "At nine."
    assert claude(client, "And low tide?", "--continue") == "At three."
    *_, in_loop, after = client.engine.prompts
    assert f"<think>{look}" in in_loop
    assert f"<think>{read}" in in_loop
    for prompt in in_loop, after:
        assert "<result>[Left out: an image. This model cannot see images.]" in prompt
        assert "<document>\nHigh tide at nine\n</document>" in prompt
    assert "At nine." in after
    assert "And low tide?" in after
    assert "billing-header" not in after
    assert served() == [(200, [])] + 3 * [(200, ["messages"])]


def test_a_vision_model_sees_the_image_that_claude_code_reads(gateway, claude, tmp_path):
    (tmp_path / "chart.png").write_bytes(vision.picture("red"))
    look = hermes("Read", file_path=str(tmp_path / "chart.png"))
    client = gateway(vision.folder(), look, "Red.", api_key=[KEY], max_model_len=CONTEXT)

    assert claude(client, "What colour is the chart?") == "Red."
    assert [len(request.images) for request in client.engine.requests] == [0, 1]
    assert f"<|im_start|>tool\n{vision.PLACEHOLDER}" in client.engine.prompts[-1]


def test_a_deferred_tool_is_shown_once_claude_code_has_found_it(gateway, claude, served):
    search = "I need it.</think>" + dsml("ToolSearch", query="select:NotebookEdit", max_results=1)
    client = gateway("v32", search, "Found.</think>Ready.", api_key=[KEY], max_model_len=CONTEXT)

    assert claude(client, "Can you edit notebooks?") == "Ready."
    assert ['"name": "NotebookEdit"' in prompt for prompt in client.engine.prompts] == [False, True]
    assert served() == 2 * [(200, [])]


def test_claude_code_compacts_after_an_overflow(gateway, claude, served, tmp_path):
    """The model's context is a quarter of what Claude Code was told."""
    logs = [long_file(tmp_path / month, 450) for month in ("march", "april", "may")]
    reads = ["Read on.</think>" + dsml("Read", file_path=path) for path in logs]
    summary = "To sum up.</think><summary>All had seven.</summary>"
    client = gateway("v32", *reads, summary, "Now I know.</think>Seven.", api_key=[KEY])

    assert claude(client, "How many herons?") == "Seven."
    assert "All had seven." in client.engine.prompts[-1]
    lowered = (200, ["max_tokens"])
    assert served() == [lowered, lowered, lowered, (400, []), lowered, lowered]
