"""`--record all`, where requests name no session."""

import pytest

from tests.support import models
from tests.support.requests import WEATHER, assistant, system, user
from tests.support.sessions import CALL, Episode, sunset


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="all")


def unnamed(client, **fields):
    return Episode(client, is_named=False, **fields)


def test_conversations_that_alternate_have_a_session_each(client):
    episodes = [unnamed(client), unnamed(client), Episode(client)]
    for _ in range(3):
        for episode in episodes:
            episode.ask(*sunset("qwen"))
    assert len({episode.id for episode in episodes}) == 3
    assert [episode.chains() for episode in episodes] == [[[0, 1, 2]]] * 3


def test_rollouts_that_say_the_same_are_kept_apart_by_their_call_ids(client):
    first, second = (unnamed(client, tools=[WEATHER]) for _ in range(2))
    second.messages = first.messages
    for _ in range(3):
        first.ask(CALL)
        second.ask(CALL.replace("Why", "How"))
    assert first.id != second.id
    assert first.chains() == second.chains() == [[0, 1, 2]]


def test_new_instructions_or_tools_are_a_branch_of_the_same_conversation(client):
    episode = unnamed(client).ask("One")
    episode.messages = [system("It is noon."), *episode.messages]
    assert episode.ask("Two").ask("Three", tools=[WEATHER]).chains() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "difference",
    [
        lambda name: ([system(f"You help {name}.")], {}),
        lambda name: ([], {"user": name}),
        lambda name: ([], {"safety_identifier": name}),
        lambda name: ([], {"metadata": {"user_id": name}}),
    ],
    ids=["system", "user", "safety_identifier", "user_id"],
)
def test_two_people_who_begin_alike_have_a_session_each(client, difference):
    greeting, episodes = unnamed(client).messages, []
    for name in "ann", "bob":
        lead, fields = difference(name)
        episodes.append(episode := unnamed(client, **fields))
        episode.messages = lead + greeting
    firsts = [episode.ask("Hello.").id for episode in episodes]
    assert [episode.ask("Yes.").id for episode in episodes] == firsts
    assert [episode.chains() for episode in episodes] == [[[0, 1]]] * 2


def test_conversations_that_nothing_tells_apart_are_not_merged(client):
    first, second = unnamed(client), unnamed(client)
    second.messages = first.messages
    starts = {episode.ask("Hello.").id for episode in (first, second)}
    second.messages[-1] = user("Something else")
    later = [episode.ask("Yes.").id for episode in (first, second)]
    assert len(starts | set(later)) == 4
    assert [episode.get()["parent_session"] for episode in (first, second)] == [None, None]
    assert [episode.ask("No.").id for episode in (first, second)] == later


@pytest.mark.parametrize(
    "change",
    [
        lambda messages: [user("An edited question"), *messages[1:]],
        lambda messages: [messages[0], assistant("An edited answer"), *messages[2:]],
        lambda messages: messages[2:],
    ],
    ids=["question", "answer", "window"],
)
def test_a_history_that_has_lost_its_start_names_the_session_that_it_came_from(client, change):
    episode = unnamed(client)
    first = episode.ask("One").ask(f"A telling answer, to {episode.messages[0]['content']}").id
    episode.messages = change(episode.messages)
    session = episode.ask("Three").get()
    assert session["id"] != first
    assert (session["parent_session"], session["starts_midway"]) == (first, True)


def test_a_calls_id_leads_to_its_session_whatever_came_before(client):
    episode = unnamed(client, tools=[WEATHER])
    first = episode.ask("One").ask(CALL).id
    episode.messages = episode.messages[2:]
    assert episode.ask("Warm").id == first


def test_the_prompt_stays_the_makers_unless_the_request_says_otherwise(client):
    episode = unnamed(client).ask("<think>\nWhy\n</think>\n\nSix")
    makers = models.chat_format("qwen").render({"messages": episode.messages}).token_ids
    assert episode.ask().prompts[1] == makers
    assert episode.ask(replay="append_only").chains() == [[0], [1, 2]]


def test_a_strict_model_is_recorded_without_replay(gateway):
    episode = unnamed(gateway("qwen", record="all", strict=True))
    assert episode.ask(*sunset("qwen")).ask().chains() == [[0], [1]]


def test_a_conversation_goes_on_in_a_new_session_when_its_own_is_full(gateway):
    episode = unnamed(gateway("qwen", record="all", max_session_bytes=2500))
    first = episode.ask("One").id
    while episode.get()["bytes"] < 2500:
        assert episode.ask("More").id == first
    assert episode.ask("More").id != first
    assert (episode.get()["starts_midway"], episode.get()["parent_session"]) == (True, first)


def test_a_raw_prompt_is_a_session_of_its_own(client):
    id = client.post("/v1/completions", prompt=["Once", "Twice"]).headers["x-tokenway-session"]
    session = Episode(client, id).get()
    assert (session["preview"], session["trajectory_count"]) == ("Once", 2)
