"""Routed experts and sampling masks stand at their tokens, and are kept once."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.gateway import in_thread
from tests.support.requests import THINK, WEATHER, assistant, user
from tests.support.sessions import (
    CALL,
    Episode,
    experts_of,
    leave_after,
    mask_for,
    rows_for,
    tell_experts,
)
from tokenway.core.errors import Interrupted


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


def unknown_rows(view, ids):
    """Checks the rows that it has, and returns the positions that it lacks."""
    known = [at for span in view["routed_experts_spans"] for at in range(*span)]
    assert (experts_of(view).tolist() if view["routed_experts"] else []) == rows_for(ids)[
        known
    ].tolist()
    return sorted({*range(len(ids) - 1)} - {*known})


def assert_all_is_known(episode):
    for row in episode.get("/trajectories")["data"]:
        ids = row["token_ids"]
        assert (unknown_rows(row, ids), row["routed_experts_spans"]) == ([], [[0, len(ids) - 1]])
        bits = enumerate(row["loss_mask"])
        assert row["sampling_mask"] == [mask_for(at, ids[at]) if bit else [] for at, bit in bits]
        for own in row["calls"]:
            call = episode.get(f"/calls/{own['index']}")
            assert unknown_rows(call, ids[: own["end"]]) == []
            assert call["sampling_mask"] == row["sampling_mask"][own["start"] : own["end"]]


@pytest.mark.parametrize("at_end", [False, True])
def test_they_stay_aligned_across_turns_choices_failovers_and_branches(client, monkeypatch, at_end):
    tell_experts(monkeypatch, client.engine, at_end=at_end)
    episode = Episode(client, tools=[WEATHER]).ask(CALL, n=3).ask("One two three", max_tokens=2)
    client.engine.play(["Four five", Interrupted("Lost.")], " six")
    episode.ask().ask("Seven eight nine", stop=" eight").ask("Ten")
    assert client.engine.requests[0].sampling.routed_experts_prompt_start > len(episode.prompts[0])
    episode.stream(n=2)
    episode.messages[3] = assistant("One changed")
    episode.ask("Eleven")
    client.ok(f"{episode.prefix}/v1/completions", prompt=[*episode.prompts[0][:9], 5, 6])
    assert episode.get()["call_count"] == 11
    assert_all_is_known(episode)


def test_a_trainers_own_ids_form_a_trajectory_that_has_them(client, monkeypatch):
    tell_experts(monkeypatch, client.engine)
    episode, ids = Episode(client), [5, 6, 7]
    for _ in range(3):
        reply = client.ok(f"{episode.prefix}/inference/v1/generate", token_ids=ids)
        ids = [*ids, *reply["choices"][0]["token_ids"], 8, 9]
    assert episode.chains() == [[0, 1, 2]]
    assert_all_is_known(episode)


def test_a_forced_token_has_its_row_and_a_mask_of_itself(gateway, monkeypatch):
    client = gateway("v32", "One two three", "Four", record="sessions")
    tell_experts(monkeypatch, client.engine)
    (row,) = Episode(client).ask(thinking_token_budget=1, **THINK).trajectories()
    ids, forced = row["token_ids"], row["calls"][0]["start"] + 1
    assert (unknown_rows(row, ids), row["loss_mask"][forced]) == ([], 0)
    assert row["sampling_mask"][forced:][:2] == [
        [ids[forced]],
        mask_for(forced + 1, ids[forced + 1]),
    ]


def test_a_session_whose_engine_tells_none_shows_none(client):
    episode = Episode(client).ask("One")
    for view in episode.trajectories()[0], episode.get("/calls/0"):
        shown = [view[name] for name in ("routed_experts", "routed_experts_spans", "sampling_mask")]
        assert shown == [None, [], None]


def test_what_an_engine_did_not_tell_is_left_out_and_not_filled(client, monkeypatch):
    tell_experts(monkeypatch, client.engine)
    episode = Episode(client).ask("One")
    client.engine.tells = False
    episode.ask("Two")
    client.engine.tells = True
    (row,) = episode.ask("Three").trajectories()
    first, second, _ = row["calls"]
    assert unknown_rows(row, row["token_ids"]) == [*range(first["end"] - 1, second["end"] - 2)]
    masks = [row["sampling_mask"][call["start"] : call["end"]] for call in row["calls"]]
    assert [all(each) for each in masks] == [any(each) for each in masks] == [True, False, True]


@pytest.mark.parametrize("at_end", [False, True])
def test_an_aborted_call_has_what_was_told_and_its_retry_has_all(client, monkeypatch, at_end):
    tell_experts(monkeypatch, client.engine, at_end=at_end)
    leave_after(episode := Episode(client).ask("One"), "Half an")
    whole, aborted = episode.ask("Whole").trajectories()
    assert unknown_rows(whole, whole["token_ids"]) == []
    lacking = range(whole["calls"][0]["end"] - 1, len(aborted["token_ids"]) - 1)
    assert unknown_rows(aborted, aborted["token_ids"]) == ([*lacking] if at_end else [])


def test_a_token_keeps_the_row_that_it_was_sampled_through(client, monkeypatch):
    """After new weights, a retry routes the same ids otherwise."""
    tell_experts(monkeypatch, client.engine)
    episode = Episode(client)
    assert episode.post().status_code == 200
    monkeypatch.setattr("tests.support.sessions.rows_for", lambda ids: rows_for(ids) + 300)
    old, new = episode.ask().ask().get("/trajectories")["data"]
    start, ids = new["calls"][0]["start"], new["token_ids"]
    assert unknown_rows(old, old["token_ids"]) == []
    shifts = (experts_of(new) - rows_for(ids)[:-1])[:, 0, 0]
    assert shifts.tolist() == [0] * (start - 1) + [300] * (len(ids) - start)


def test_with_an_image_only_the_outputs_rows_can_be_placed(client, monkeypatch):
    def expand(prompt):
        return [*prompt[:3], *[7] * 40, *prompt[3:]]

    tell_experts(monkeypatch, client.engine, expand=expand)
    (row,) = Episode(client).ask("One").ask("Two more").trajectories()
    spans = [[call["start"] - 1, call["end"] - 1] for call in row["calls"]]
    assert row["routed_experts_spans"] == spans
    seen = [at + 40 for span in spans for at in range(*span)]
    assert experts_of(row).tolist() == rows_for(expand(row["token_ids"]))[seen].tolist()


def widen(monkeypatch, kind):
    """Each row then has 1,000 experts, whose numbers fit a byte."""

    def wide_rows(ids):
        return np.tile(rows_for(ids), 250).astype(kind)

    monkeypatch.setattr("tests.support.sessions.rows_for", wide_rows)


def test_a_position_is_kept_once_in_a_byte_for_each_expert_and_outlasts_a_restart(
    tmp_path, monkeypatch
):
    def talk(client):
        episode = Episode(client).ask("One", n=4).ask("Two").ask("Three", replay="template")
        return episode.ask("Four", n=2)

    options = {"record": "sessions", "store": f"sqlite:///{tmp_path}/store.db"}
    with in_thread("qwen", **options) as client:
        plain = talk(client).get()["bytes"]
        tell_experts(monkeypatch, client.engine)
        widen(monkeypatch, np.int64)
        rows = (episode := talk(client)).get("/trajectories")["data"]
        kept = (episode.get()["bytes"] - plain) // 1000
    sequences = [tuple(row["token_ids"]) for row in rows]
    starts = {ids[:end] for ids in sequences for end in range(1, len(ids))}
    # Each of the four further choices keeps the two rows that it was sampled through.
    assert 0 <= kept - len(starts) - 4 * 2 <= 3
    with in_thread("qwen", **options) as episode.client:
        assert episode.get("/trajectories")["data"] == rows


def test_they_count_against_the_limits(gateway, monkeypatch):
    client = gateway("qwen", record="sessions", max_session_bytes=160_000, max_reply_bytes=200_000)
    tell_experts(monkeypatch, client.engine)
    widen(monkeypatch, np.uint8)
    episode = Episode(client)
    episode.messages = [user("word " * 60)]
    assert episode.post().status_code == 200
    episode.ask("One")
    first = episode.get("/trajectories")
    assert (len(first["data"]), first["has_more"]) == (1, True)
    episode.messages[-1] = user("more " * 70)
    episode.ask("Two")
    assert episode.post().json()["error"]["code"] == "session_full"
    refusal = client.http.get(f"{episode.prefix}/calls/2")
    assert (refusal.status_code, "--max-reply-bytes" in refusal.text) == (400, True)
    start = len(episode.prompts[-1]) - 1
    call = episode.get("/calls/2", routed_experts_prompt_start=start)
    assert (call["routed_experts_spans"], len(experts_of(call))) == ([[start, start + 2]], 2)


def test_masks_that_a_stream_keeps_for_its_session_are_bounded(gateway, monkeypatch):
    client = gateway("qwen", "word " * 50, record="sessions", max_reply_bytes=200_000)
    generate = client.engine.generate

    async def with_wide_masks(request):
        async for step in generate(request):
            yield replace(step, sampling_masks=[range(5000)] * len(step.token_ids))

    monkeypatch.setattr(client.engine, "generate", with_wide_masks)
    assert "--max-reply-bytes" in Episode(client).post(stream=True).text
