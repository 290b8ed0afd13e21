"""A trajectory trains only on what the agent saw, and says what sampled it."""

import asyncio

import pytest

from tests.support import models
from tests.support.gateway import NAME, events_of, in_thread, wait_for
from tests.support.requests import THINK, WEATHER, assistant, user
from tests.support.sessions import Episode, leave_after, tell_policy, trained
from tokenway.core.errors import Interrupted, StoreFailed
from tokenway.sessions.stored import StoredSessions


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


def reward(episode, value):
    episode.client.http.patch(episode.prefix, json={"reward": value}).raise_for_status()


def learned(episode):
    """Of each trajectory, the text that it trains on and its reward."""
    decode = models.model("qwen").vocabulary.decode_text
    rows = episode.get("/trajectories")["data"]
    return [(decode(trained(row)).replace("<|im_end|>", "|"), row["reward"]) for row in rows]


def test_an_answer_that_the_client_left_earns_nothing_of_its_retrys_reward(client):
    leave_after(episode := Episode(client), "Half an")
    reward(episode.ask("Whole"), 1)
    assert learned(episode) == [("", None), ("Whole|", 1)]


def test_what_a_later_call_went_on_from_is_trained_on(client):
    leave_after(episode := Episode(client), "Half an")
    episode.messages += [assistant("Half an"), user("Go on")]
    reward(episode.ask("More"), 1)
    assert learned(episode) == [("Half anMore|", 1)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_whose_write_only_seemed_to_fail_is_not_trained_on(client, monkeypatch, stream):
    episode, append = Episode(client).ask("One"), StoredSessions.append

    async def unheard(*arguments, **options):
        await append(*arguments, **options)
        raise StoreFailed("It has stalled.")

    with monkeypatch.context() as patch:
        patch.setattr(StoredSessions, "append", unheard)
        client.engine.play("Lost")
        assert "store_unavailable" in episode.post(stream=stream).text
    wait_for(lambda: episode.get()["calls"][1]["aborted"])
    reward(episode.ask("Two"), 1)
    assert learned(episode) == [("One|Two|", 1), ("", None)]
    assert episode.get()["calls"][1]["finish_reason"] is None


@pytest.mark.parametrize("closes", [False, True])
def test_a_client_that_leaves_while_its_call_is_written_has_not_got_it(client, monkeypatch, closes):
    episode, append = Episode(client), StoredSessions.append

    async def slow(*arguments, **options):
        await asyncio.sleep(0.5)
        await append(*arguments, **options)

    monkeypatch.setattr(StoredSessions, "append", slow)
    body = {"model": NAME, "messages": episode.messages}
    with pytest.raises(Exception, match="timed out"):
        client.http.post(f"{episode.prefix}/v1/chat/completions", json=body, timeout=0.2)
    if closes:
        assert episode.patch(reward=1, closed=True)["call_count"] == 1
    wait_for(lambda: client.status(episode.prefix) == 200 and learned(episode) == [("", None)])


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_was_delivered_stays_so(client, route, stream):
    episode = Episode(client)
    assert episode.post(route, max_tokens=9, stream=stream).status_code == 200
    assert learned(episode.ask("Two")) == [("Hello.|", None), ("Two|", None)]


def test_a_reward_is_for_the_calls_before_it(client):
    reward(episode := Episode(client).ask("One"), 1)
    episode.ask("Two")
    episode.messages = [user("Another task")]
    assert learned(episode.ask("Three")) == [("One|", 1), ("Two|", None), ("Three|", None)]
    client.http.patch(episode.prefix, json={"metadata": {"a": 1}})
    assert (episode.get()["rewarded_calls"], learned(episode)[2][1]) == (1, None)
    reward(episode, 2)
    assert learned(episode) == [("One|Two|", 2), ("Three|", 2)]


def test_a_row_says_what_was_repaired_and_how_it_was_sampled(client):
    episode = Episode(client, tools=[WEATHER])
    episode.ask("<tool_call>\n{'name': 'get_weather', 'arguments': {'city': 'Oslo'}}\n</tool_call>")
    (row,) = episode.ask("Warm", temperature=0.7, seed=3).trajectories()
    assert [bool(call["malformed"]) for call in row["calls"]] == [True, False]
    assert [call["sampling"]["seed"] for call in row["calls"]] == [None, 3]
    assert row["calls"][1]["sampling"]["temperature"] == 0.7
    assert row["calls"][0]["created_at"] == episode.get()["created_at"]
    assert row["logprobs_mode"] is None


def versions(row):
    return [(span["version"], span["end"] - span["start"]) for span in row["weight_versions"]]


def test_each_token_has_the_version_that_sampled_it(client, monkeypatch):
    tell_policy(monkeypatch, client.engine, ("raw_logprobs", "1"), ("raw_logprobs", "1", "2"))
    episode = Episode(client).ask("One").ask("Two more")
    (row,) = episode.trajectories()
    assert (versions(row), row["logprobs_mode"]) == ([("1", 2), ("1", 1), ("2", 2)], "raw_logprobs")
    covered = [at for span in row["weight_versions"] for at in range(span["start"], span["end"])]
    assert covered == [at for at, bit in enumerate(row["loss_mask"]) if bit]
    assert versions(episode.reply["choices"][0]) == [("1", 1), ("2", 2)]


@pytest.mark.parametrize(
    ("scripts", "fields", "expected"),
    [
        (["One two three"], {"stop": " two"}, [(None, 2)]),
        ([["One", Interrupted("Lost.")], " two"], {}, [(None, 1), ("2", 2)]),
        (["One two three", "Four"], {"thinking_token_budget": 1, **THINK}, [(None, 2), ("2", 2)]),
    ],
    ids=["stop string", "failover", "budget"],
)
def test_the_version_of_what_ended_early_is_not_guessed(
    gateway, monkeypatch, scripts, fields, expected
):
    client = gateway("v32", *scripts, record="sessions")
    tell_policy(monkeypatch, client.engine, ("raw_logprobs", "1"), ("processed_logprobs", "2"))
    (row,) = Episode(client).ask(**fields).trajectories()
    assert versions(row) == expected
    assert row["logprobs_mode"] == ("raw_logprobs" if len(scripts) == 1 else None)


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/v1/chat/completions"])
def test_a_stream_that_asks_for_ids_gets_their_versions(client, monkeypatch, route):
    tell_policy(monkeypatch, client.engine, (None, "7"))
    events = events_of(
        Episode(client).post(route, max_tokens=9, stream=True, return_token_ids=True)
    )
    assert "'weight_versions': [{'version': '7', 'start': 0, 'end': 3}]" in str(events)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_counts_once_for_all_its_choices_as_in_the_usage(client, stream):
    episode, prompt = Episode(client), client.render()["token_ids"]
    episode.post(messages=[user("Hi")], n=3, stream=stream)
    assert (episode.get()["call_count"], episode.get()["input_tokens"]) == (3, len(prompt))


def test_ids_belong_to_their_tokenizer_and_not_to_a_models_name(tmp_path):
    options = {"record": "sessions", "store": f"sqlite:///{tmp_path}/store.db"}

    def spellers(episode):
        return [call["spelled_by"] for call in episode.get()["calls"]]

    with in_thread("qwen", **options) as first:
        episode = Episode(first).ask("One")
        assert spellers(episode) == [NAME]
    with in_thread("llama", **options) as episode.client:
        assert spellers(episode.ask("Two")) == [None, NAME]
        assert [call["parent"] for call in episode.get()["calls"]] == [None, None]
    with in_thread("qwen", served_model_name="renamed", **options) as episode.client:
        assert spellers(episode) == ["renamed", None]
