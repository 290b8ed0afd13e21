"""Typed text and replay, under the template or encoder of every family in ../shared/families.

Each family has its own control tokens here, on a vocabulary of single bytes.
"""

import json
import tarfile
from functools import cache

import pytest

import tokenway
from tests.support.byte_models import byte_model
from tests.support.markers import PLACES
from tests.support.models import SHARED
from tests.support.requests import assistant, call, result, user
from tokenway.core.adjustments import Adjustments
from tokenway.offline import ChatFormat
from tokenway.pipeline.replay import Replay
from tokenway.protocols.chat.convert import to_task
from tokenway.protocols.chat.request import ChatBody
from tokenway.tokens.encoder import to_ids

pytestmark = pytest.mark.golden

FAMILIES = SHARED / "families"
NAMES = sorted(spec.parent.name for spec in FAMILIES.glob("*/spec.json")) or ["missing"]


@cache
def added_tokens(name):
    (path,) = (*FAMILIES.glob(f"models/{name}.tar.xz"), *SHARED.glob(f"models/{name}.tar.xz"))
    with tarfile.open(path) as archive:
        tokenizer = json.load(archive.extractfile(f"{name}/tokenizer.json"))
    return {token["content"]: token["special"] for token in tokenizer["added_tokens"]}


@pytest.fixture(scope="module", params=NAMES)
def family(request):
    folder = FAMILIES / request.param
    spec = json.loads((folder / "spec.json").read_bytes())
    tokens = spec.get("control_tokens") or added_tokens(spec["tokenizer"])
    template = folder / "chat_template.jinja"
    model = byte_model(
        {spec.get("rename", {}).get(text, text): special for text, special in tokens.items()},
        template.read_text("utf-8") if template.exists() else None,
        bos=spec["bos_token"],
        stops=[spec["eos_token"], *spec["stop_tokens"]],
        config=spec.get("config"),
    )
    outputs = (folder / "outputs.jsonl").read_bytes().splitlines()
    return model, list(map(json.loads, outputs))


def test_typed_markers_stay_text(family):
    model, _ = family

    def controls(place, text):
        ids = ChatFormat(model).render(PLACES[place](text)).token_ids
        return [id for id in ids if id in model.vocabulary.control_ids]

    for place in PLACES:
        try:
            expected = controls(place, "zqz")
        except tokenway.InvalidRequest:
            assert "tool_calls" not in model.template.value.source, place
            continue
        assert controls(place, "x".join(model.vocabulary.controls)) == expected, place


def test_a_turn_that_comes_back_without_its_reasoning_is_replayed(family):
    model, outputs = family
    chat = ChatFormat(model)

    def conversation(request):
        return to_task(ChatBody.model_validate(request), model, Adjustments()).source

    finished = [case for case in outputs if case["expect"]["finish_reason"] != "length"]
    assert finished
    for case in finished:
        request, sampled = case["request"], model.encoder.encode(case["output"]).tolist()
        reply, replay = chat.parse(request, sampled), Replay(model, 1 << 24, 60)
        first = replay.build(conversation(request), "", append_only=False)
        replay.remember(first.origin, first.ids, to_ids(sampled), reply, bool(reply.reasoning))
        sequence = [*first.ids, *sampled]

        calls = [call(c.name, c.arguments, f"id{n}") for n, c in enumerate(reply.tool_calls)]
        following = [result("ok", made["id"]) for made in calls] or [user("More")]
        bare, whole = (
            request | {"messages": [*request["messages"], turn, *following]}
            for turn in (
                assistant(reply.content, *calls),
                assistant(reply.content, *calls, reasoning_content=reply.reasoning),
            )
        )
        fresh = chat.render(whole).token_ids
        forced = replay.build(conversation(bare), "", append_only=True).ids.tolist()
        assert forced[: len(sequence)] == sequence, case["id"]
        rest = forced[len(sequence) :]
        assert rest == fresh[-len(rest) :], case["id"]
        if fresh[: len(sequence)] == sequence:  # The template does not rewrite the turn.
            replayed = replay.build(conversation(bare), "", append_only=False)
            assert replayed.ids.tolist() == fresh, case["id"]
