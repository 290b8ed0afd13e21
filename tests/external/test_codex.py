"""The real Codex CLI against a gateway. It needs npm."""

import json
from pathlib import Path

import pytest

from tests.support.gateway import NAME
from tests.support.outside import check, clean_environment, from_npm, long_file, node, write
from tests.support.requests import dsml

pytestmark = pytest.mark.external

VERSION = "0.177.3"
KEY = "codex-key"
CONFIG = """
model = "{model}"
model_provider = "tokenway"
model_context_window = {context}
model_reasoning_effort = "high"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.tokenway]
name = "tokenway"
base_url = "{url}/v1"
env_key = "TOKENWAY_KEY"
request_max_retries = 0
stream_max_retries = 0
stream_idle_timeout_ms = {idle_ms}
{provider}

[features]
"""
REMOTE_COMPACTION = 'capabilities.remote_compaction = "v2"'
FEATURES_OFF = """
api_key_model_discovery apps daemon_auto_start daemon_updates in_app_updates plugins remote_plugin
skill_mcp_dependency_install system_proxy_fallback tool_suggest unbounded_connection_retries
workspace_dependencies shell_snapshot
""".split()


@pytest.fixture
def codex(tmp_path):
    """`codex(client, prompt)` runs one turn in `tmp_path`, and returns the events it printed."""
    program = from_npm("codex", {"@openai/codex": VERSION}) / ".bin/codex"

    def run(client, prompt, idle_ms=60_000, provider="", context=32768):
        options = {"idle_ms": idle_ms, "provider": provider, "context": context}
        config = CONFIG.format(model=NAME, url=client.url, **options)
        config += "".join(f"{name} = false\n" for name in FEATURES_OFF)
        flags = ["--json", "--strict-config", "--skip-git-repo-check", "--sandbox", "read-only"]
        with clean_environment(node().parent, TOKENWAY_KEY=KEY) as environment:
            write(Path(environment["HOME"], ".codex/config.toml"), config)
            done = check(
                program, "exec", *flags, prompt, cwd=tmp_path, env=environment, timeout=120
            )
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def items(events, kind):
    done = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item for item in done if item["type"] == kind]


def test_codex_completes_a_turn_with_a_command_and_a_namespaced_call(
    gateway, codex, served, tmp_path
):
    (tmp_path / "note.txt").write_text("seven herons")
    read = "I must read it.</think>" + dsml("exec_command", cmd="cat note.txt")
    ask = "Is there a goal?</think>" + dsml("goals__get_goal")
    client = gateway("v32", read, ask, "Now I know.</think>Seven.", api_key=[KEY])
    events = codex(client, "How many herons?")

    [command] = items(events, "command_execution")
    assert (command["exit_code"], command["aggregated_output"]) == (0, "seven herons")
    assert [message["text"] for message in items(events, "agent_message")] == ["Seven."]
    assert events[-1]["type"] == "turn.completed"
    last = client.engine.prompts[-1]
    assert f"<think>{read}" in last
    assert "seven herons</result>" in last
    assert "<think>Is there a goal?</think>" in last
    assert '"goal":null' in last.rpartition("<result>")[2]
    assert served() == 3 * [(200, [])]


def test_heartbeats_keep_codex_waiting_past_its_idle_limit(gateway, codex):
    script = [4.0, "Hm.</think>Still", 4.0, " here."]
    client = gateway("v32", script, api_key=[KEY], heartbeat_interval=0.2)
    [message] = items(codex(client, "Hello?", idle_ms=2500), "agent_message")
    assert message["text"] == "Still here."


def test_codex_has_its_history_compacted_and_goes_on(gateway, codex, served, tmp_path):
    long_file(tmp_path / "days", 200)
    read = "I must read it.</think>" + dsml("exec_command", cmd="cat days")
    scripts = [read, "Hm.</think>Each day had seven.", "Done.</think>Seven."]
    client = gateway("v32", *scripts, api_key=[KEY])
    events = codex(client, "How many herons?", provider=REMOTE_COMPACTION, context=12_000)

    assert [message["text"] for message in items(events, "agent_message")] == ["Seven."]
    *_, full, compacted = client.engine.prompts
    assert "Summarize the conversation above" in full
    assert "How many herons?" in compacted and "Each day had seven." in compacted
    assert "by the weir" not in compacted
    assert served() == 3 * [(200, [])]


def test_codex_goes_on_over_http_when_it_is_set_to_a_websocket(gateway, codex):
    client = gateway("v32", "Hm.</think>Here.", api_key=[KEY])
    events = codex(client, "Hello?", provider="supports_websockets = true")
    assert [message["text"] for message in items(events, "agent_message")] == ["Here."]
    assert not [event for event in events if "Reconnecting" in str(event)]
