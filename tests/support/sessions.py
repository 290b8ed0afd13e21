"""A client in a recorded session, and what must hold of any trajectories."""

import asyncio
import json
import subprocess
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from threading import Event
from unittest.mock import patch
from uuid import uuid4

import numpy as np
import pytest

from tests.support import models
from tests.support.gateway import NAME, TOKENWAY, events_of, wait_for
from tests.support.requests import assistant, hermes, result, user
from tokenway.engines.base import WeightSpan

CALL = "<think>\nWhy\n</think>\n\n" + hermes("get_weather", city="Paris").replace(": ", ":")
"""The template would write it with other spacing."""


def sunset(family):
    pieces = models.encode(family, "sun") + models.encode(family, "s") + models.encode(family, "et")
    assert pieces != models.encode(family, "sunset")
    return pieces


def trained(trajectory):
    pairs = zip(trajectory["token_ids"], trajectory["loss_mask"], strict=True)
    return [id for id, mask in pairs if mask]


class Episode:
    """It drops reasoning and respaces arguments, and keeps the ids that each reply told it of."""

    def __init__(self, client, id=None, *, is_named=True, **fields):
        self.client, self.fields, self.id = client, fields, id or f"run-{uuid4()}"
        self.prefix = f"/sessions/{self.id}" if is_named else ""
        self.messages = [user(f"Question {uuid4()}")]
        self.sent, self.prompts, self.outputs = [], [], []

    def post(self, route="/v1/chat/completions", **fields):
        body = {"model": NAME, "messages": self.messages, **self.fields, **fields}
        self.sent.append(json.loads(json.dumps(body)))
        response = self.client.http.post(self.prefix + route, json=body)
        self.id = response.headers.get("x-tokenway-session", self.id)
        return response

    def ask(self, *script, **fields):
        if script:
            self.client.engine.play(list(script))
        response = self.post(return_token_ids=True, **fields)
        assert response.status_code == 200, response.text
        self.reply = reply = response.json()
        self.prompts += [reply["prompt_token_ids"]] * len(reply["choices"])
        self.outputs += [choice["token_ids"] for choice in reply["choices"]]
        message = reply["choices"][0]["message"]
        calls = message.get("tool_calls", [])
        for function in (call["function"] for call in calls):
            function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=1)
        results = [result("Sunny", call["id"]) for call in calls] or [user("More")]
        self.messages = [*self.messages, assistant(message["content"], *calls), *results]
        return self

    def stream(self, **fields):
        return events_of(self.post(stream=True, **fields))

    def get(self, path="", **query):
        response = self.client.http.get(f"/sessions/{self.id}{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def patch(self, path="", **change):
        response = self.client.http.patch(f"/sessions/{self.id}{path}", json=change)
        assert response.status_code == 200, response.text
        return response.json()

    def trajectories(self):
        """They hold each call once, with the ids that its client was told of and no others."""
        trajectories, calls = self.get("/trajectories")["data"], {}
        for trajectory in trajectories:
            ids, mask, logprobs = (trajectory[n] for n in ("token_ids", "loss_mask", "logprobs"))
            assert len(ids) == len(mask) == len(logprobs) == trajectory["calls"][-1]["end"]
            assert all(value == 0 for value, bit in zip(logprobs, mask, strict=True) if not bit)
            outside = list(mask)
            for call in trajectory["calls"]:
                start, end = call["start"], call["end"]
                assert call["index"] not in calls
                calls[call["index"]] = None if call["aborted"] else (ids[:start], ids[start:end])
                outside[start:end] = [0] * (end - start)
            assert not any(outside)
        assert sorted(calls) == list(range(self.get()["call_count"]))
        if self.outputs:
            finished = [calls[index] for index in sorted(calls) if calls[index]]
            assert finished == list(zip(self.prompts, self.outputs, strict=True))
        return trajectories

    def chains(self):
        return [[call["index"] for call in each["calls"]] for each in self.trajectories()]


def leave_after(episode, text):
    """Its client leaves a stream once it has the text."""

    def call_count():
        return episode.client.http.get(episode.prefix).json().get("call_count", 0)

    before = call_count()
    episode.client.engine.play([text, 30.0])
    body = {"model": NAME, "messages": episode.messages, "stream": True}
    path = f"{episode.prefix}/v1/chat/completions"
    with episode.client.http.stream("POST", path, json=body) as reply:
        next(line for line in reply.iter_lines() if text.split()[-1] in line)
    wait_for(lambda: call_count() > before)


def tell_policy(monkeypatch, engine, *policies):
    """As vLLM does: each request's mode comes first, and its versions with its last token."""
    generate, left = engine.generate, list(policies)

    async def telling(request):
        (mode, *versions), length = left.pop(0), 0
        async for step in generate(request):
            step = step if length else replace(step, logprobs_mode=mode)
            length += len(step.token_ids)
            if step.finish:
                starts = range(len(versions))
                ends = [*starts[1:], length]
                step.weight_versions = list(map(WeightSpan, versions, starts, ends))
            yield step

    monkeypatch.setattr(engine, "generate", telling)


def rollout(client, version, id=None, **notes):
    """A session that gets one call by those weights, and then the notes."""
    with pytest.MonkeyPatch.context() as patcher:
        tell_policy(patcher, client.engine, (None, version))
        episode = Episode(client, id).ask("An answer.")
    if notes:
        episode.patch(**notes)
    return episode


def run_across(episode, action, *arguments, **fields):
    """Posts a call, and holds back its last token until `action()` is done. Returns its reply."""
    engine, waits, may_end = episode.client.engine, Event(), Event()
    generate = engine.generate

    async def held(request):
        async for step in generate(request):
            if step.finish:
                waits.set()
                await asyncio.to_thread(may_end.wait, 30)
            yield step

    with patch.object(engine, "generate", held), ThreadPoolExecutor(1) as thread:
        running = thread.submit(episode.post, *arguments, **fields)
        try:
            assert waits.wait(30)
            action()
        finally:
            may_end.set()
        return running.result()


def rows_for(ids):
    """Made-up experts in two layers. Each row depends on its position and on all ids up to it."""
    sums = np.cumsum(np.asarray(ids, np.int64) * np.arange(1, len(ids) + 1))
    return np.stack([sums % modulus for modulus in (251, 241, 239, 233)], 1).reshape(-1, 2, 2)


def mask_for(position, id):
    return [id, position]


def tell_experts(monkeypatch, engine, *, at_end=False, expand=list):
    """Its steps get experts and masks, while `engine.tells` is true.

    As from vLLM, the experts may come only `at_end`. `expand` gives the ids that its model sees.
    """
    generate = engine.generate
    monkeypatch.setattr(engine, "tells", True, raising=False)

    async def telling(request):
        ids, told = expand(request.prompt), request.sampling.routed_experts_prompt_start or 0
        prompt_tokens = len(ids)
        async for step in generate(request):
            masks = [mask_for(at, id) for at, id in enumerate(step.token_ids, len(ids))]
            ids += step.token_ids
            if engine.tells:
                step.sampling_masks, step.routed_experts = masks, []
                if step.finish or not at_end:
                    step.routed_experts, told = [rows_for(ids)[told:-1]], len(ids) - 1
            yield replace(step, prompt_tokens=prompt_tokens)

    monkeypatch.setattr(engine, "generate", telling)


def experts_of(view):
    return np.load(BytesIO(b64decode(view["routed_experts"])))


class Trainer:
    def __init__(self, client, **query):
        self.client, self.query = client, {"closed": True, **query}

    def fetch(self):
        """The ids of the sessions that were closed since the last time."""
        ids = []
        for _ in range(1000):
            page = self.client.http.get("/sessions", params=self.query).raise_for_status().json()
            ids += [session["id"] for session in page["data"]]
            self.query["cursor"] = page["next_cursor"]
            if not page["has_more"]:
                return ids
        raise AssertionError("The list has no end.")


def check_recorded_logprobs(client, network, folder):
    """Three sampled turns export as one trajectory, which `network` scores as the engine did."""
    import torch

    episode = Episode(client, temperature=1.2, max_tokens=12)
    for seed in range(3):
        episode.ask(seed=seed)
    command = [*TOKENWAY, "export", folder / "out.jsonl", "--url", client.url]
    subprocess.run([*command, "--session", episode.id], check=True)
    (row,) = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    assert trained(row) == [id for output in episode.outputs for id in output]
    ids, mask = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"][1:]).bool()
    with torch.no_grad():
        scores = network(ids[None]).logits[0, :-1].log_softmax(-1)
    expected = scores.gather(1, ids[1:, None])[mask, 0]
    assert expected.min() < -1
    difference = (torch.tensor(row["logprobs"][1:])[mask] - expected).abs().max()
    assert difference < 1e-3
