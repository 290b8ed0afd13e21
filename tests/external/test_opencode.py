"""The real opencode against a gateway. It needs npm."""

import json
from pathlib import Path

import pytest

from tests.support.gateway import NAME
from tests.support.outside import PLATFORM, check, clean_environment, from_npm, write
from tests.support.requests import dsml

pytestmark = pytest.mark.external

VERSION = "1.19.5"
KEY = "opencode-key"
CONTEXT = 32768
SWITCHED_OFF = "AUTOUPDATE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS CLAUDE_CODE EXTERNAL_SKILLS"


@pytest.fixture
def opencode(tmp_path):
    """`opencode(client, limit, prompt)` runs one turn in `tmp_path`, and returns its texts."""
    modules = from_npm("opencode", {"opencode-ai": VERSION})
    program = modules / f"opencode-{PLATFORM}" / "bin/opencode"

    def run(client, limit, prompt):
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
            done = check(program, "run", *flags, prompt, cwd=tmp_path, env=environment, timeout=200)
        events = [json.loads(line) for line in done.stdout.splitlines()]
        print(events)
        return [event["part"]["text"] for event in events if event["type"] == "text"]

    return run


def write_log(path, lines):
    path.write_text("".join(f"Day {day}: seven herons by the weir.\n" for day in range(lines)))
    return dsml("read", filePath=str(path))


def test_opencode_compacts_when_its_context_fills(gateway, opencode, served, tmp_path):
    first = "March first.</think>" + write_log(tmp_path / "march.txt", 500)
    second = "Then April.</think>" + write_log(tmp_path / "april.txt", 500)
    third = "Then May.</think>" + write_log(tmp_path / "may.txt", 1)
    scripts = first, second, third, "To sum up.</think>Both had seven.", "Now I know.</think>Seven."
    client = gateway("v32", *scripts, api_key=[KEY], max_model_len=CONTEXT)
    texts = opencode(client, {"context": CONTEXT, "output": 8192}, "How many herons?")
    print(texts, served())
