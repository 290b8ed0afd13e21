"""SmolLM2 with its real weights, on the CPU."""

import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import models, tiny_networks
from tests.support.gateway import NAME, serve, wait_for
from tests.support.requests import tool, user
from tests.support.sessions import check_recorded_logprobs
from tokenway.core.sampling import Sampling
from tokenway.engines.transformers.sampler import Sampler

pytestmark = pytest.mark.slow

QUESTION = [user("What is the capital of France?")]


@pytest.fixture(scope="module")
def server():
    flags = ["--tool-call-parser", "hermes", "--", "--device", "cpu", "--max-num-seqs", "2"]
    with serve(models.SMOL, "--engine", "transformers", "--record", "sessions", *flags) as process:
        yield process.wait()


@pytest.fixture(scope="module")
def network():
    return AutoModelForCausalLM.from_pretrained(models.SMOL, dtype="float32")


def sampled(server, messages=QUESTION, **fields):
    reply = server.client.chat(
        messages=messages, return_token_ids=True, **{"max_tokens": 8, **fields}
    )
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (QUESTION, {}),
        (
            [user("Sum this up: " + "The river rose in the night. " * 45)],
            {"repetition_penalty": 1.3},
        ),
    ],
    ids=["short", "longer than a prefill chunk"],
)
def test_at_temperature_zero_the_tokens_are_those_of_generate(server, network, messages, options):
    inputs = AutoTokenizer.from_pretrained(models.SMOL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = network.generate(**inputs, do_sample=False, max_new_tokens=16, **options)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert sampled(server, messages, temperature=0, max_tokens=16, **options) == [expected.tolist()]


def test_prompt_logprobs_are_the_networks(server, network):
    ids = models.encode(models.SMOL, "The river rose in the night. " * 40)
    reply = server.client.ok("/v1/completions", prompt=ids, echo=True, logprobs=1, max_tokens=0)
    with torch.inference_mode():
        rows = network(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    expected = rows[range(len(ids) - 1), ids[1:]].tolist()
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected, abs=1e-3
    )


@tiny_networks.in_loop
async def test_a_step_says_that_its_logprobs_are_raw_and_names_its_weights(network):
    async with tiny_networks.engine_for(models.SMOL) as engine:
        wanted = tiny_networks.request([504, 3575], temperature=0.5, top_k=2, seed=1, max_tokens=1)
        (step,) = (await tiny_networks.reply(engine, wanted)).steps
    with torch.inference_mode():
        raw = network(torch.tensor([[504, 3575]])).logits[0, -1].log_softmax(-1)
    assert (step.logprobs_mode, step.weight_versions[0][:2]) == ("raw_logprobs", ("default", 0))
    assert step.logprobs[0].logprob == pytest.approx(float(raw[step.token_ids[0]]), abs=1e-4)


def test_the_sdks_stream_helper_gets_a_real_answer(server):
    with server.client.openai.chat.completions.stream(
        model=NAME, messages=QUESTION, temperature=0, max_tokens=16
    ) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


def test_parse_returns_an_object_of_the_schema(server):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    completion = server.client.openai.chat.completions.parse(
        model=NAME, messages=QUESTION, response_format=City, temperature=0, max_tokens=60
    )
    assert isinstance(completion.choices[0].message.parsed, City)


def test_a_named_tool_is_called_with_valid_arguments(server):
    definition = tool("pick", colour={"enum": ["red", "blue"]})
    definition["function"]["parameters"]["additionalProperties"] = False
    choice = {"type": "function", "function": {"name": "pick"}}
    reply = server.client.chat(tools=[definition], tool_choice=choice, temperature=0, max_tokens=60)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["colour"] in ("red", "blue")


def test_a_seed_repeats_whatever_else_is_running(server):
    with ThreadPoolExecutor() as pool:
        (five, six), (again,) = pool.map(
            lambda f: sampled(server, temperature=1.5, **f), [{"seed": 5, "n": 2}, {"seed": 6}]
        )
    assert five != six == again


def test_min_tokens_holds_the_stop_back(server):
    (ids,) = sampled(server, logit_bias={"2": 100}, min_tokens=3)
    assert ids.index(2) == 3


def test_requests_run_side_by_side_and_leaving_frees_their_places(server):
    create = server.client.openai.chat.completions.create
    endless = {
        "model": NAME,
        "messages": QUESTION,
        "stream": True,
        "extra_body": {"ignore_eos": True},
    }
    with create(**endless), create(**endless):
        assert server.client.status("/live") == 200
    wait_for(lambda: server.client.metric("tokenway_requests_in_flight") == 0)
    assert len(sampled(server, max_tokens=2)[0]) == 2


@pytest.mark.parametrize(
    ("options", "possible"),
    [
        ({}, {0, 1, 2, 3}),
        ({"temperature": 0}, {0}),
        ({"top_k": 3}, {0, 1, 2}),
        ({"top_p": 0.6}, {0, 1}),
        ({"min_p": 0.4}, {0, 1, 2}),
        ({"logit_bias": {0: -100, 3: -100}}, {1, 2}),
    ],
)
def test_each_filter_leaves_the_tokens_that_it_should(options, possible):
    sampler = Sampler(Sampling(seed=1, **options), [], 4, None)
    assert {sampler.pick(torch.tensor([0.4, 0.3, 0.2, 0.1]).log()) for _ in range(200)} == possible


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_tokens_all_over_the_vocabulary_are_drawn_as_often_as_they_should(top_p):
    chances = {3: 0.4, 700: 0.3, 701: 0.15, 999: 0.1, 256: 0.05}
    logits = torch.full((1000,), -30.0)
    logits[list(chances)] = torch.tensor(list(chances.values())).log()
    kept = dict(list(chances.items())[: 5 if top_p == 1 else 3])
    sampling = Sampling(seed=1, top_p=top_p)
    sampler = Sampler(sampling, [], 1000, None, logprobs_mode="processed_logprobs")
    drawn = Counter(sampler.pick(logits) for _ in range(2000))
    expected = {id: chance / sum(kept.values()) for id, chance in kept.items()}
    assert {id: count / 2000 for id, count in drawn.items()} == pytest.approx(expected, abs=0.03)
    (last,) = sampler.score_last(logits, 0)
    assert math.exp(last.logprob) == pytest.approx(expected[last.token_id], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.6}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.3}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [0, 0, 0, 0]),
    ],
)
def test_penalties_count_output_tokens_and_repetition_the_prompt_too(options, expected):
    sampler = Sampler(Sampling(temperature=0, **options), [1], 2, None)
    assert [sampler.pick(torch.tensor([2.0, 1.5])) for _ in expected] == expected


def test_a_recorded_conversation_exports_the_logprobs_of_a_forward_pass(server, network, tmp_path):
    check_recorded_logprobs(server.client, network, tmp_path)
