"""Agent libraries in a tool loop, on vLLM with DeepSeek-V3.2's own tokenizer."""

import asyncio
import json
from contextlib import ExitStack
from itertools import count, pairwise
from types import SimpleNamespace

import agents
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from benchmarks import prefix_cache
from tests.support import models
from tests.support.gateway import NAME, serve
from tests.support.requests import WEATHER, dsml, result, user
from tests.support.vllm import Script, vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

MODEL = "deepseek-v3.2"
QUESTION, ANSWER = "Is Oslo or Tromsø warmer?", "Oslo is warmer."
FORECASTS = {"Oslo": "9° and wet", "Tromsø": "2° and clear"}
THOUGHTS = ["I start with Oslo.", "Tromsø is next.", "Nine is more than two."]
ACTIONS = [*(dsml("get_weather", city=city) for city in FORECASTS), ANSWER]
_SEEDS = count(1000)


class Place(BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the weather."""
    return FORECASTS[city]


@pytest.fixture(scope="module")
def stack():
    """Two gateways on one vLLM, since replay would hide what a client fails to send back."""
    script = Script()
    with ExitStack() as running:
        engine = running.enter_context(vllm_server(MODEL, script)).wait(seconds=500)
        plain, replaying = (
            running.enter_context(serve(MODEL, "--upstream", engine.client.url, *flags))
            for flags in ([], ["--replay"])
        )
        yield SimpleNamespace(
            script=script, plain=plain.wait().client, replaying=replaying.wait().client
        )


class Loop:
    """The model's three steps. A request's seed selects its step."""

    def __init__(self, script):
        self._script = script
        self.seeds = [next(_SEEDS) for _ in ACTIONS]
        steps = zip(self.seeds, THOUGHTS, ACTIONS, strict=True)
        script.play({seed: f"{thought}</think>{action}" for seed, thought, action in steps})

    def check(self, *, keeps_reasoning):
        """Each prompt that vLLM got is the one before it, the model's step, and the result."""
        decode = models.files(MODEL).vocabulary.decode
        added = [record for seed in self.seeds for record in self._script.added(seed)]
        prompts = [decode(record["prompt_token_ids"]) for record in added]
        assert prompts[0].endswith(f"{QUESTION}<｜Assistant｜><think>")
        steps = zip(pairwise(prompts), THOUGHTS[:2], ACTIONS[:2], FORECASTS.values(), strict=True)
        for (before, after), thought, action, forecast in steps:
            assert after == (
                f"{before}{thought if keeps_reasoning else ''}</think>{action}<｜end▁of▁sentence｜>"
                f"\n\n<function_results>\n<result>{forecast}</result>\n</function_results>"
                "\n\n<think>"
            )


@pytest.fixture
def loop(stack):
    return Loop(stack.script)


def test_the_openai_sdk_finishes_a_loop_on_chat(stack, loop):
    history, tools = [user(QUESTION)], [openai.pydantic_function_tool(Place, name="get_weather")]
    for seed in loop.seeds:
        with stack.plain.openai.chat.completions.stream(
            model=NAME, messages=history, tools=tools, reasoning_effort="high", seed=seed
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        history.append(message)
        for call in message.tool_calls or ():
            history.append(result(get_weather(call.function.parsed_arguments.city), call.id))
    assert (message.reasoning_content, message.content) == (THOUGHTS[-1], ANSWER)
    loop.check(keeps_reasoning=True)


def test_the_openai_sdk_finishes_a_loop_on_responses(stack, loop):
    history = [user(QUESTION)]
    for seed in loop.seeds:
        with stack.plain.openai.responses.stream(
            model=NAME,
            input=history,
            tools=[{"type": "function", **WEATHER["function"]}],
            reasoning={"effort": "high"},
            store=False,
            extra_body={"seed": seed},
        ) as stream:
            response = stream.get_final_response()
        history += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            text = get_weather(**json.loads(call.arguments))
            history += [{"type": "function_call_output", "call_id": call.call_id, "output": text}]
    assert response.output_text == ANSWER
    assert response.usage.input_tokens_details.cached_tokens > 0
    loop.check(keeps_reasoning=True)


def test_the_anthropic_sdk_finishes_a_loop(stack, loop):
    history = [user(QUESTION)]
    for seed in loop.seeds:
        with stack.plain.anthropic.messages.stream(
            model=NAME,
            max_tokens=4096,
            messages=history,
            tools=[{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}],
            thinking={"type": "enabled", "budget_tokens": 1024},
            extra_body={"seed": seed},
        ) as stream:
            message = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        history += [{"role": "assistant", "content": message.content}, user(results)]
    assert (message.stop_reason, message.content[-1].text) == ("end_turn", ANSWER)
    assert message.usage.cache_read_input_tokens > 0
    loop.check(keeps_reasoning=True)


@pytest.mark.parametrize(
    ("server", "options", "keeps_reasoning"),
    [
        ("plain", {}, False),
        ("replaying", {}, True),
        ("plain", {"use_responses_api": True, "include": ["reasoning.encrypted_content"]}, True),
    ],
)
def test_langchain_finishes_a_loop(stack, loop, monkeypatch, server, options, keeps_reasoning):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    history, weather = [HumanMessage(QUESTION)], langchain_tool(get_weather)
    model = ChatOpenAI(
        model=NAME,
        base_url=f"{getattr(stack, server).url}/v1",
        api_key="unused",
        reasoning_effort="high",
        max_retries=0,
        **options,
    ).bind_tools([weather])
    for seed in loop.seeds:
        message = model.invoke(history, stream=True, extra_body={"seed": seed})
        history += [message, *map(weather.invoke, message.tool_calls)]
    assert message.text == ANSWER
    loop.check(keeps_reasoning=keeps_reasoning)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_finishes_a_loop(stack, loop, streamed):
    agents.set_tracing_disabled(True)
    seeds = iter(loop.seeds)

    class Seeded(openai.AsyncOpenAI):
        """The runner makes the requests, so each gets its seed on the way out."""

        def post(self, path, *, body, **options):
            return super().post(path, body={**body, "seed": next(seeds)}, **options)

    async def run():
        async with Seeded(base_url=f"{stack.plain.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Compare the weather.",
                model=agents.OpenAIResponsesModel(NAME, client),
                model_settings=agents.ModelSettings(reasoning={"effort": "high"}),
                tools=[agents.function_tool(get_weather)],
            )
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            outcome = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in outcome.stream_events():
                pass
            return outcome

    assert asyncio.run(run()).final_output == ANSWER
    loop.check(keeps_reasoning=True)


def test_replay_keeps_a_loop_cached_for_a_client_that_drops_reasoning(stack):
    without, with_replay = (
        prefix_cache.hit_rate(prefix_cache.tool_loop(client, stack.script))
        for client in (stack.plain, stack.replaying)
    )
    assert without < 0.99 <= with_replay
