"""The Vercel AI SDK and OpenAI's JavaScript SDK against a gateway. It needs npm."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.gateway import NAME
from tests.support.outside import check, clean_environment, from_npm, node
from tests.support.requests import dsml

pytestmark = pytest.mark.external

VERSIONS = {"ai": "7.1.5", "@ai-sdk/openai": "4.0.133", "openai": "7.79.0", "zod": "4.6.7"}
KEY = "javascript-key"
THOUGHTS = ["I must look it up.", "Now I know."]
CALL = f"{THOUGHTS[0]}</think>" + dsml("get_weather", city="Paris", days=1)
SCRIPTS = CALL, f"{THOUGHTS[1]}</think>It sleets.", 'Easy.</think>{"sky": "sleet"}'
MODES = pytest.mark.parametrize("mode", ["buffered", "streamed"])


def run(client, script, *arguments):
    # A module finds its imports from the folder that it is in.
    source = Path(__file__).parent / "javascript" / script
    copy = shutil.copy(source, from_npm("javascript", VERSIONS).parent)
    with clean_environment(OPENAI_BASE_URL=f"{client.url}/v1", OPENAI_API_KEY=KEY) as environment:
        return json.loads(check(node(), copy, NAME, *arguments, env=environment, timeout=60).stdout)


def assert_whole_conversation(client, printed):
    assert (printed["text"], printed["parsed"]) == ("It sleets.", {"sky": "sleet"})
    _, in_loop, after = client.engine.prompts
    assert f"<think>{CALL}" in in_loop
    assert "<result>Sleet in Paris</result>" in in_loop
    assert "<result>Sleet in Paris</result>" in after
    assert after.endswith("It sleets.<｜end▁of▁sentence｜><｜User｜>As JSON?<｜Assistant｜><think>")


@MODES
def test_the_vercel_provider_refers_to_stored_reasoning(gateway, served, mode):
    """Without options it neither asks for reasoning nor shows it."""
    thinks = {"default_chat_template_kwargs": {"thinking": True}}
    client = gateway("v32", *SCRIPTS, api_key=[KEY], **thinks)
    printed = run(client, "vercel.mjs", mode, "{}")
    assert_whole_conversation(client, printed)
    assert (printed["references"] > 0, printed["warnings"]) == (True, [])
    assert served() == 3 * [(200, [])]


@MODES
@pytest.mark.parametrize("store", [True, False])
def test_the_vercel_provider_shows_reasoning_that_it_asks_for(gateway, served, mode, store):
    client = gateway("v32", *SCRIPTS, api_key=[KEY])
    options = {"forceReasoning": True, "reasoningEffort": "high", "store": store}
    printed = run(client, "vercel.mjs", mode, json.dumps(options))
    assert_whole_conversation(client, printed)
    assert (printed["thoughts"], printed["warnings"]) == (THOUGHTS, [])
    assert (printed["references"] > 0) == store
    assert served() == 3 * [(200, [])]


@MODES
@pytest.mark.parametrize("loop", ["chat", "responses"])
def test_openais_sdk_keeps_its_reasoning(gateway, served, mode, loop):
    client = gateway("v32", *SCRIPTS, api_key=[KEY])
    printed = run(client, "openai.mjs", loop, mode)
    assert_whole_conversation(client, printed)
    assert printed["thoughts"] == THOUGHTS
    assert served() == 3 * [(200, [])]


@MODES
def test_replay_puts_back_the_reasoning_that_run_tools_drops(gateway, served, mode):
    client = gateway("v32", *SCRIPTS, api_key=[KEY], replay=True)
    assert_whole_conversation(client, run(client, "openai.mjs", "runTools", mode))
    assert served() == 3 * [(200, [])]
