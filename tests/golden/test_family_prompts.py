"""Typed text and replay, under the template or encoder of every family in ../shared/families.

Each family has its own control tokens here, on a vocabulary of single bytes.
"""

import pytest

import tokenway
from tests.support import families
from tests.support.markers import PLACES
from tests.support.replay import OneTurn
from tests.support.requests import assistant, call, result, user
from tokenway.core.adjustments import Adjustments
from tokenway.offline import ChatFormat
from tokenway.pipeline.replay import Replay
from tokenway.protocols.chat.request import ChatBody, to_task
from tokenway.tokens.encoder import to_ids

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module", params=families.NAMES)
def family(request):
    return families.on_bytes(request.param), families.cases(request.param, "outputs")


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
        reply, replay, memory = chat.parse(request, sampled), Replay(model), OneTurn()
        first = replay.build(conversation(request), "", memory, append_only=False)
        output, has_thought = to_ids(sampled), bool(reply.reasoning)
        memory.sample = replay.sample(first.origin, first.ids, output, reply, has_thought)
        memory.sequence = first.ids + output
        sequence = [*first.ids, *sampled]

        calls = [call(c.name, c.arguments, c.written_id or c.id) for c in reply.tool_calls]
        following = [result("ok", made["id"]) for made in calls] or [user("More")]
        bare, whole = (
            request | {"messages": [*request["messages"], turn, *following]}
            for turn in (
                assistant(reply.content, *calls),
                assistant(reply.content, *calls, reasoning_content=reply.reasoning),
            )
        )
        fresh = chat.render(whole).token_ids
        forced = replay.build(conversation(bare), "", memory, append_only=True).ids.tolist()
        assert forced[: len(sequence)] == sequence, case["id"]
        rest = forced[len(sequence) :]
        assert rest == fresh[-len(rest) :], case["id"]
        if fresh[: len(sequence)] == sequence:  # The template does not rewrite the turn.
            replayed = replay.build(conversation(bare), "", memory, append_only=False)
            assert replayed.ids.tolist() == fresh, case["id"]
