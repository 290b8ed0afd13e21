"""A real LiteLLM proxy between the Python SDKs and a gateway."""

from pathlib import Path

import pytest
import yaml

from tests.support.gateway import NAME, Client, Process, free_port
from tests.support.outside import clean_environment, from_pypi
from tests.support.requests import WEATHER, dsml, result, user

pytestmark = pytest.mark.external

KEY, PROXY_KEY = "litellm-key", "sk-proxy"
BUNDLED = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
"""Lists that it would otherwise fetch."""
THOUGHT = "I must look it up."
CALL = dsml("get_weather", city="Paris")
SCRIPTS = f"{THOUGHT}</think>{CALL}", "Now I know.</think>It sleets."
FILLER = "[System: Empty message content sanitised to satisfy protocol]"
"""On the way to Messages, LiteLLM writes this in place of empty content."""
QUESTION, FUNCTION = user("Weather in Paris?"), WEATHER["function"]


@pytest.fixture(scope="module")
def proxy(gateway, tmp_path_factory):
    """Its models are named after the protocol that it speaks to the gateway."""
    url = gateway("v32", api_key=[KEY]).url
    routes = {
        "chat": {
            "model": f"hosted_vllm/{NAME}",
            "api_base": f"{url}/v1",
            "use_chat_completions_api": True,
        },
        "responses": {"model": f"openai/responses/{NAME}", "api_base": f"{url}/v1"},
        "messages": {"model": f"anthropic/{NAME}", "api_base": url},
    }
    config = {
        "model_list": [
            {
                "model_name": name,
                "litellm_params": {**route, "api_key": KEY},
                "model_info": {"supports_reasoning": True},
            }
            for name, route in routes.items()
        ],
        "general_settings": {"master_key": PROXY_KEY},
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
    }
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    programs = from_pypi(Path(__file__).parent / "litellm" / "requirements.txt")
    command = [programs / "litellm", "--config", "config.yaml", "--host", "127.0.0.1"]
    bundled = {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED.split()}
    with (
        # In its default mode it reads any .env file above the folder that it is installed in.
        clean_environment(programs, LITELLM_MODE="PRODUCTION", **bundled) as environment,
        Process(
            [*command, "--port", port], port, environment, inherit=False, cwd=folder
        ) as process,
    ):
        process.wait("/health/liveliness")
        yield Client(port, PROXY_KEY)


def chat(proxy, model, stream):
    options = {"model": model, "tools": [WEATHER], "reasoning_effort": "high"}

    def reply(*messages):
        if not stream:
            return (
                proxy.openai.chat.completions.create(messages=messages, **options)
                .choices[0]
                .message
            )
        with proxy.openai.chat.completions.stream(messages=messages, **options) as events:
            return events.get_final_completion().choices[0].message

    first = reply(QUESTION)
    second = reply(QUESTION, first, result("Sleet", first.tool_calls[0].id))
    return getattr(first, "reasoning_content", None), second.content


def messages(proxy, model, stream):
    options = {
        "model": model,
        "max_tokens": 4096,
        "tools": [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}],
        "thinking": {"type": "enabled", "budget_tokens": 2048},
    }

    def reply(*messages):
        if not stream:
            return proxy.anthropic.messages.create(messages=messages, **options).content
        with proxy.anthropic.messages.stream(messages=messages, **options) as events:
            return events.get_final_message().content

    first = reply(QUESTION)
    found = {"type": "tool_result", "tool_use_id": first[-1].id, "content": "Sleet"}
    second = reply(QUESTION, {"role": "assistant", "content": first}, user([found]))
    return first[0].thinking, second[-1].text


def responses(proxy, model, stream):
    tools = [{"type": "function", **FUNCTION}]
    options = {"model": model, "tools": tools, "reasoning": {"effort": "high"}}

    def reply(*items):
        if not stream:
            return proxy.openai.responses.create(input=list(items), **options)
        *_, last = proxy.openai.responses.create(input=list(items), stream=True, **options)
        return last.response

    first = reply(QUESTION).output
    (call,) = (item for item in first if item.type == "function_call")
    found = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    return first[0].content[0].text, reply(QUESTION, *first, found).output_text


@pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
@pytest.mark.parametrize("loop", [chat, messages, responses])
def test_a_tool_loop_keeps_its_reasoning_through_the_proxy(
    gateway, proxy, served, loop, route, stream
):
    client = gateway("v32", *SCRIPTS, api_key=[KEY])
    shown, answer = loop(proxy, route, stream)

    # From Responses to chat it passes on only a summary, and the thought goes back by its id.
    assert shown == (None if (loop, route) == (chat, "responses") else THOUGHT)
    assert answer == "It sleets."
    filler = FILLER if (loop, route, stream) == (chat, "messages", True) else ""
    assert f"<think>{THOUGHT}</think>{filler}{CALL}" in client.engine.prompts[-1]
    assert "<result>Sleet</result>" in client.engine.prompts[-1]
    assert served() == 2 * [(200, [])]
