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


@MODES
@pytest.mark.parametrize("variant", [{}, {"forceReasoning": True, "reasoningEffort": "high"},{"forceReasoning": True, "reasoningEffort": "high", "store": False}])
def test_vercel(gateway, served, mode, variant):
    client = gateway("v32", *SCRIPTS, api_key=[KEY], default_chat_template_kwargs={"thinking": True})
    print(run(client, "vercel.mjs", mode, json.dumps(variant)))
    print([p.partition("Weather in")[2] for p in client.engine.prompts[1:]])


@MODES
@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_openai(gateway, served, mode, protocol):
    client = gateway("v32", *SCRIPTS, api_key=[KEY])
    print(run(client, "openai.mjs", protocol, mode))
    print([p.partition("Weather in")[2] for p in client.engine.prompts[1:]])
