"""What a small model on a CPU cannot make SGLang do, on a stand-in that has its shapes."""

import asyncio
import base64
import json
from contextlib import contextmanager

import numpy as np
import orjson
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support import models
from tests.support.gateway import in_thread, wait_for
from tests.support.replica import FakeReplica, unpacked
from tests.support.requests import user
from tokenway.core.errors import Aborted, GenerationFailed, InvalidRequest, Overloaded
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, WeightSpan
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.dialect import ErrorReply, ImpossibleIds
from tokenway.engines.replicas.sglang.replies import EventStream, Output
from tokenway.engines.replicas.sglang.requests import Setup, logprobs_mode
from tokenway.tokens.encoder import to_ids

PROMPT = to_ids([1, 2, 3])


def event(ids, end, finish=None, *, repeats=False, start=0, **meta):
    """For the tokens of `ids` from `start` to before `end`."""
    ids = ids[0 if repeats else start : end]
    meta = {"finish_reason": finish, "prompt_tokens": 3, "completion_tokens": end} | meta
    meta["output_token_logprobs"] = [[-id / 100, id, None] for id in ids]
    return {"text": '"finish_reason":null', "output_ids": ids, "meta_info": meta}


def as_bytes(*events):
    return b"".join(b"data: %b\n\n" % orjson.dumps(each) for each in events) + b"data: [DONE]\n\n"


def read(data, cuts=(), max_tokens=None):
    """The steps, and the error that follows them."""

    async def run():
        request, steps = EngineRequest("id", PROMPT, Sampling(max_tokens, logprobs=0)), []
        inbox = Inbox(request)
        stream = EventStream(Output(request, models.model("v32"), None), inbox, lambda _: None)
        inbox.put = steps.append
        inbox.fail = steps.append
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            stream.feed(data[start:end])
        stream.end()
        return (steps[:-1], steps[-1]) if isinstance(steps[-1], Exception) else (steps, None)

    return asyncio.run(run())


@given(st.lists(st.integers(1, 4), min_size=1, max_size=8), st.booleans(), st.data())
def test_both_forms_of_stream_give_each_token_once_however_they_are_cut(sizes, repeats, data):
    ids, ends = [7, 7, 8, 9] * 8, np.cumsum(sizes).tolist()
    finishes = [None] * (len(ends) - 1) + [{"type": "length"}]
    parts = zip([0, *ends], ends, finishes, strict=False)
    whole = as_bytes(*(event(ids, end, f, repeats=repeats, start=start) for start, end, f in parts))
    steps, error = read(whole, sorted(data.draw(st.sets(st.integers(0, len(whole)), max_size=5))))
    assert ([id for step in steps for id in step.token_ids], error) == (ids[: ends[-1]], None)
    assert [p.logprob for step in steps for p in step.logprobs] == [
        -id / 100 for id in ids[: ends[-1]]
    ]


def test_few_events_are_parsed_when_each_repeats_a_long_output():
    ids = list(range(1000, 2200))
    events = [event(ids, end, repeats=True) for end in range(1, len(ids))]
    steps, error = read(as_bytes(*events, event(ids, len(ids), {"type": "stop"}, repeats=True)))
    assert ([id for step in steps for id in step.token_ids], error) == (ids, None)
    assert len(steps) < len(ids) / 2


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (event([5, 6], 2, {"type": "abort"}, start=1), Aborted),  # It repeats the last id.
        (event([5, 6], 2, {"type": "abort", "status_code": 503, "message": "Full"}), Overloaded),
        (event([5, 6], 2, {"type": "abort", "status_code": 400, "message": "No"}), InvalidRequest),
        (event([5, 6], 2, {"type": "abort", "status_code": 500, "message": "Oh"}), ErrorReply),
        (event([5, 6, 2], 3, {"type": "stop", "matched": "NaN happened"}), GenerationFailed),
        (event([5, 6, 10**9], 3, start=2), ImpossibleIds),
        ({"error": {"message": "No", "code": 400}}, InvalidRequest),
    ],
)
def test_an_event_that_ends_badly_adds_no_token(last, kind):
    steps, error = read(as_bytes(event([5, 6], 2), last))
    assert ([step.token_ids for step in steps], type(error)) == ([[5, 6]], kind)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("limit", [2, 3, 5])
def test_a_limit_holds_that_the_replica_was_not_told(repeats, limit):
    ids = [4, 5, 6, 7, 8, 9]
    events = [event(ids, end, start=start, repeats=repeats) for start, end in ((0, 2), (2, 5))]
    steps, error = read(as_bytes(*events, event(ids, 6, start=5)), max_tokens=limit)
    found = [id for step in steps for id in step.token_ids]
    assert (found, steps[-1].finish, error) == (ids[:limit], "length", None)


def test_a_prompt_that_the_replica_has_cut_is_an_error():
    steps, error = read(as_bytes(event([5], 1, {"type": "stop"}, prompt_tokens=2)))
    assert not steps and "--allow-auto-truncate" in error.message


def test_a_stream_that_is_cut_short_has_the_versions_that_are_sure():
    ids, told = [5] * 9, [(0, 2, "a"), (2, 3, "a"), (3, 4, "b"), (4, 8, "c")]
    steps, _ = read(as_bytes(*(event(ids, e, start=s, weight_version=v) for s, e, v in told)))
    assert steps[-1].weight_versions == [("a", 0, 3), ("b", 3, 4), WeightSpan("c", 7)]


@pytest.mark.parametrize(
    ("fields", "tempers", "mode"),
    [
        ({"top_p": 0.9}, True, "raw_logprobs"),
        ({"temperature": 0}, True, "raw_logprobs"),
        ({"temperature": 0.5, "top_p": 0.9}, False, "raw_logprobs"),
        ({"temperature": 0.5}, True, "processed_logprobs"),
        ({"temperature": 0.5}, None, None),
        ({"temperature": 0.5, "top_p": 0.9}, True, None),
        ({"presence_penalty": 1}, False, "processed_logprobs"),
        ({"presence_penalty": 1, "temperature": 0.5}, False, None),
    ],
)
def test_logprobs_get_vllms_name_only_where_they_are_the_same(fields, tempers, mode):
    setup = Setup(tempers_logprobs=tempers)
    assert logprobs_mode(Sampling(**fields), setup, has_grammar=False) == mode


class FakeSglang(FakeReplica):
    def __init__(self, family, **setup):
        self.setup = {"served_model_name": "theirs", "model_path": "theirs"} | setup
        self.setup["max_req_input_len"] = 999
        super().__init__(family)
        self.owned_by = "sglang"

    async def _command(self, request):
        if request.path != "/generate":
            return web.json_response(self.setup)
        body = await request.json()
        if (rank := body.get("routed_dp_rank")) and rank >= self.setup["dp_size"]:
            error = {"message": f"routed_dp_rank={rank} out of range", "code": 400}
            return web.Response(body=as_bytes({"error": error}))
        params, prompt = body["sampling_params"], body["input_ids"]
        ids = self.script[: params["max_new_tokens"]]
        top = [[-place / (params["temperature"] or 1), place, None] for place in range(5)]
        meta = {"prompt_tokens": len(prompt), "output_top_logprobs": [top] * len(ids)}
        if body.get("return_routed_experts"):
            rows = np.arange(body["routed_experts_start_len"], len(prompt) + len(ids) - 1)
            meta["routed_experts"] = base64.b64encode(rows.astype("<i4").repeat(6)).decode()
        self.requests += [body] * (not body["rid"].startswith("probe"))
        reply = event(ids, len(ids), {"type": "stop"}, **meta)
        return web.Response(body=as_bytes(reply) if body.get("stream") else json.dumps(reply))


@contextmanager
def behind_a_gateway(family="v32", gateway=None, **setup):
    with (
        FakeSglang(family, **setup) as replica,
        in_thread(family, upstream=[replica.url], **gateway or {}) as client,
    ):
        yield client, replica


def test_the_gateway_finds_out_what_it_is_and_sends_the_rendered_ids():
    with behind_a_gateway() as (client, replica):
        assert client.chat()["choices"][0]["message"]["content"] == "Hello."
        assert replica.requests[0]["input_ids"] == client.render()["token_ids"]
        assert client.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1000
        client.chat(n=13)
    names = [body["rid"] for body in replica.requests]
    assert not [a for a in names for b in names if a != b and b.startswith(a)]


@pytest.mark.parametrize(
    ("setup", "sent"),
    [
        ({}, None),
        ({"enable_priority_scheduling": True}, -5),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, 5),
    ],
)
def test_a_lower_priority_goes_first_as_on_vllm(setup, sent):
    with behind_a_gateway(**setup) as (client, replica):
        client.chat(priority=5)
        assert replica.requests[0]["priority"] == sent


def test_a_seed_is_sent_to_a_deterministic_replica_and_is_refused_by_a_strict_model_otherwise():
    with behind_a_gateway(enable_deterministic_inference=True) as (client, replica):
        assert "x-tokenway-adjusted" not in client.try_chat(seed=3, temperature=1).headers
        assert replica.requests[0]["sampling_params"]["sampling_seed"] == 3
    with behind_a_gateway(gateway={"strict": True}) as (client, _):
        error = client.try_chat(seed=3, temperature=1).json()["error"]
        assert "--enable-deterministic-inference" in error["message"]
        error = client.try_chat(logprobs=True, temperature=0.5).json()["error"]
        assert "SGLANG_RETURN_ORIGINAL_LOGPROB" in error["message"]


def test_conversations_spread_over_its_ranks_and_outlast_their_loss():
    def ask():
        for number in range(24):
            client.chat(messages=[user(f"{number} " * 300)])

    with behind_a_gateway(gateway={"health_interval": 60}, dp_size=2) as (client, replica):
        ask()
        assert {body["routed_dp_rank"] for body in replica.requests} == {0, 1}
        replica.setup["dp_size"] = 1
        ask()
        assert replica.requests[-1]["routed_dp_rank"] is None


def test_its_experts_come_in_vllms_shape(monkeypatch):
    monkeypatch.setitem(models.model("v32").files.config, "num_experts_per_tok", 2)
    with behind_a_gateway(enable_return_routed_experts=True) as (client, _):
        reply = client.chat(routed_experts_prompt_start=2)
    positions = range(2, reply["usage"]["total_tokens"] - 1)
    experts = unpacked(reply["choices"][0]["routed_experts"])
    assert experts.tolist() == [[[place] * 2] * 3 for place in positions]


def test_it_serves_no_embedding_model():
    with behind_a_gateway(gateway={"runner": "pooling"}) as (client, _):
        wait_for(lambda: "Serve this model on vLLM" in client.http.get("/health").text)
