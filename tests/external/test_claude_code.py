"""The real Claude Code against a gateway. It needs npm."""

import json

import pytest
from PIL import Image

from tests.support.gateway import NAME
from tests.support.outside import PLATFORM, check, clean_environment, from_npm
from tests.support.pdfs import pdf
from tests.support.requests import dsml

pytestmark = pytest.mark.external

VERSION = "2.1.358"
KEY = "claude-key"
CONTEXT = 131072


@pytest.fixture
def claude(tmp_path):
    """`claude(client, prompt, *flags)` runs one turn in `tmp_path`, and returns its events."""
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

        def run(client, prompt, *flags, **variables):
            done = check(
                *(program, "--print", prompt, "--output-format", "stream-json", "--verbose"),
                *("--max-turns", 5, *flags),
                cwd=tmp_path,
                env=environment | variables | {"ANTHROPIC_BASE_URL": client.url},
                timeout=120,
            )
            return [json.loads(line) for line in done.stdout.splitlines()]

        yield run


def test_claude_code_reads_an_image_and_a_pdf_and_goes_on(gateway, claude, served, tmp_path):
    Image.new("RGB", (32, 32), "red").save(tmp_path / "chart.png")
    (tmp_path / "tides.pdf").write_bytes(pdf("High tide at nine"))
    look = "First the chart.</think>" + dsml("Read", file_path=str(tmp_path / "chart.png"))
    read = "Now the table.</think>" + dsml("Read", file_path=str(tmp_path / "tides.pdf"))
    scripts = look, read, "Now I know.</think>At nine.", "Six hours on.</think>At three."
    client = gateway("v32", *scripts, api_key=[KEY], max_model_len=CONTEXT)

    assert claude(client, "When is high tide?")[-1]["result"] == "At nine."
    assert claude(client, "And low tide?", "--continue")[-1]["result"] == "At three."
    print(served())
