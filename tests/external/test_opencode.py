"""The real opencode against a gateway. It needs npm."""

import json
from pathlib import Path

import pytest

from tests.support.gateway import NAME
from tests.support.outside import PLATFORM, check, clean_environment, from_npm, long_file, write
from tests.support.requests import dsml

pytestmark = pytest.mark.external

VERSION = "1.19.5"
KEY = "opencode-key"
CONTEXT = 32768
SUMMARY, ANSWER = "To sum up.</think>Both had seven.", "Now I know.</think>Seven."
SWITCHED_OFF = "AUTOUPDATE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS CLAUDE_CODE EXTERNAL_SKILLS"


@pytest.fixture
def opencode(tmp_path):
    """`opencode(client, prompt)` runs one turn in `tmp_path`, and returns its answer."""
    modules = from_npm("opencode", {"opencode-ai": VERSION})
    program = modules / f"opencode-{PLATFORM}" / "bin/opencode"

    def run(client, prompt, status=0):
        limit = {"context": CONTEXT, "output": 8192}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{client.url}/v1", "apiKey": KEY},
            "models": {NAME: {"limit": limit, "options": {"reasoningEffort": "high"}}},
        }
        config = {
            "model": f"tokenway/{NAME}",
            "provider": {"tokenway": provider},
            "enabled_providers": ["tokenway"],
            "share": "disabled",
        }
        switches = {f"OPENCODE_DISABLE_{name}": "1" for name in SWITCHED_OFF.split()}
        with clean_environment(**switches) as environment:
            folder = Path(environment["HOME"], ".config/opencode")
            write(folder / "opencode.json", json.dumps(config))
            # It fetches its library for plug-ins at every start, unless that seems to be there.
            locked = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": VERSION}}}}
            write(folder / "package-lock.json", json.dumps(locked))
            (folder / "node_modules").mkdir()
            flags = ["--format", "json", "--title", "Herons"]  # A title would take a script.
            done = check(
                program,
                "run",
                *flags,
                prompt,
                cwd=tmp_path,
                env=environment,
                timeout=120,
                status=status,
            )
        events = [json.loads(line) for line in done.stdout.splitlines()]
        return [event["part"]["text"] for event in events if event["type"] == "text"][-1]

    return run


def read(thought, path, lines):
    return f"{thought}</think>" + dsml("read", filePath=long_file(path, lines))


def test_opencode_fills_its_context_and_compacts(gateway, opencode, served, tmp_path):
    reads = [
        read("March first.", tmp_path / "march", 500),
        read("Then April.", tmp_path / "april", 500),
        read("Then May.", tmp_path / "may", 1),
    ]
    client = gateway("v32", *reads, SUMMARY, ANSWER, api_key=[KEY], max_model_len=CONTEXT)
    assert opencode(client, "How many herons?") == "Seven."

    _, _, fullest, _, compacted = client.engine.prompts
    assert all(f"<think>{each}" in fullest for each in reads[:2])
    assert fullest.count("Day 499: seven herons") == 2
    assert "Both had seven." in compacted
    assert len(compacted) < len(fullest)
    # Less room is left after the fullest prompt than opencode asks for.
    assert served() == [(200, []), (200, []), (200, ["max_tokens"]), (200, []), (200, [])]


def test_opencode_compacts_after_an_overflow(gateway, opencode, served, tmp_path):
    reads = read("March.", tmp_path / "march", 500), read("April.", tmp_path / "april", 1000)
    client = gateway("v32", *reads, SUMMARY, ANSWER, api_key=[KEY], max_model_len=CONTEXT)
    # Its status tells of the error, though it has got over it.
    assert opencode(client, "How many herons?", status=1) == "Seven."
    assert "Both had seven." in client.engine.prompts[-1]
    assert [status for status, _ in served()] == [200, 200, 400, 200, 200]
