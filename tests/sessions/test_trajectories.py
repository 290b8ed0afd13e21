"""What a session's calls keep, and how they join into trajectories."""

import random
from datetime import datetime
from itertools import chain
from os.path import commonprefix

import pytest

from tests.support import models, vision
from tests.support.gateway import NAME, events_of, wait_for
from tests.support.protocols import as_messages, as_responses
from tests.support.requests import THINK, WEATHER, WHOLE_CALLS, assistant, system, user
from tests.support.sessions import CALL, Episode, sunset, trained
from tokenway.core.errors import GenerationFailed, Overloaded
from tokenway.gateway import recording
from tokenway.templates import base

THOUGHTS = {
    "qwen": "<think>\nWhy\n</think>\n\n",
    "v32": "Why</think>",
    "harmony": "<|channel|>analysis<|message|>Why<|end|><|start|>assistant",
}


@pytest.fixture
def client(gateway):
    return gateway("qwen", record="sessions")


@pytest.mark.parametrize("family", ["qwen", "v32", "harmony", "llama", "mistral", "coder"])
def test_a_tool_loop_and_the_turns_after_it_are_one_trajectory(gateway, family):
    fields = THINK if family == "v32" else {}
    episode = Episode(gateway(family, record="sessions"), tools=[WEATHER], **fields)
    thought, is_harmony = THOUGHTS.get(family, ""), family == "harmony"
    for _ in range(2):
        episode.ask(thought + WHOLE_CALLS[family] + "<|call|>" * is_harmony)
        assert episode.messages[-1]["role"] == "tool"
        episode.ask(thought + "<|channel|>final<|message|>" * is_harmony, *sunset(family))
    (trajectory,) = episode.trajectories()
    assert trained(trajectory) == [*chain(*episode.outputs)]
    expected = zip(trajectory["token_ids"], trajectory["loss_mask"], strict=True)
    assert trajectory["logprobs"] == [-id / 1000 * mask for id, mask in expected]
    assert (trajectory["parent_call"], trajectory["starts_midway"]) == (None, False)
    assert episode.reply["choices"][0]["logprobs"] is None


def test_a_request_is_kept_with_every_digit(client):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 10**30 + 1}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    episode = Episode(client, tools=[tool]).ask("One")
    assert episode.get("/calls/0")["request"] == episode.sent[0]


def test_a_call_keeps_what_it_was_made_from(client):
    episode = Episode(client, tools=[WEATHER]).ask(CALL)
    bias = {"5": 1.5}
    episode.ask("Warm", temperature=0.5, seed=7, logit_bias=bias, top_logprobs=2, typical_p=0.5)
    call, (prompt, output) = episode.get("/calls/1"), (episode.prompts[1], episode.outputs[1])
    assert [episode.get(f"/calls/{index}")["request"] for index in (0, 1)] == episode.sent
    assert (call["prompt_token_ids"], call["token_ids"]) == (prompt, output)
    told = episode.reply["choices"][0]["logprobs"]["content"]
    assert call["logprobs"] == [entry["logprob"] for entry in told]
    assert call["top_logprobs"] == [[[id, -id / 1000], [id + 1, -id / 1000 - 1]] for id in output]
    assert episode.get("/calls/0")["top_logprobs"] is None
    start = len(episode.prompts[0])
    end = start + len(episode.outputs[0])
    assert call["spans"] == {"replayed": [[start, end]], "cached": [], "forced": []}
    assert {"temperature": 0.5, "seed": 7, "logit_bias": bias}.items() <= call["sampling"].items()
    assert 0 < call["timings"]["first_token_seconds"] <= call["timings"]["total_seconds"]
    facts = {"model": NAME, "adapter": None, "adjusted": ["typical_p"], "finish_reason": "stop"}
    facts |= {"route": "/v1/chat/completions", "parent": 0, "shared_tokens": end}
    assert (facts | {"diverged_at": None, "trajectory": 0}).items() <= call.items()
    session = episode.get()
    assert session["calls"][1].items() <= call.items()
    assert session["preview"] == episode.messages[0]["content"]
    assert session["output_tokens"] == sum(map(len, episode.outputs))


@pytest.mark.parametrize("stream", [False, True])
def test_one_trajectory_goes_through_every_protocol(client, stream):
    episode, bodies = Episode(client, tools=[WEATHER]).ask(CALL), []
    for route, spelled in ("/v1/responses", as_responses), ("/v1/messages", as_messages):
        bodies.append({"model": NAME, "stream": stream, **spelled(episode.messages)})
        response = client.http.post(episode.prefix + route, json=bodies[-1])
        assert response.status_code == 200
        assert '"logprob"' not in response.text
        episode.messages += episode.messages[-2:]
    (trajectory,) = episode.get("/trajectories")["data"]
    assert trained(trajectory) == episode.outputs[0] * 3
    assert [episode.get(f"/calls/{index}")["request"] for index in (1, 2)] == bodies


def test_stored_responses_and_raw_prompts_extend_a_trajectory(client):
    episode = Episode(client)
    client.engine.play(["<think>\nWhy\n</think>\n\n", *sunset("qwen")])
    first = client.ok(f"{episode.prefix}/v1/responses", input="Hi")
    client.ok(f"{episode.prefix}/v1/responses", input="More", previous_response_id=first["id"])
    (trajectory,) = episode.trajectories()
    client.ok(f"{episode.prefix}/v1/completions", prompt=[*trajectory["token_ids"], 5])
    assert episode.chains() == [[0, 1, 2]]


def test_a_request_can_ask_for_the_makers_rendering(client):
    episode = Episode(client).ask("<think>\nWhy\n</think>\n\nSix")
    makers = models.chat_format("qwen").render({"messages": episode.messages}).token_ids
    sequence = episode.prompts[0] + episode.outputs[0]
    rendered = episode.post("/v1/chat/completions/render").json()["token_ids"]
    assert rendered[: len(sequence)] == sequence
    assert episode.ask("Ten", replay="template").prompts[1] == makers
    branch = episode.trajectories()[1]
    at = branch["diverged_at"]
    assert (makers[:at], makers[at] != sequence[at]) == (sequence[:at], True)


def test_the_date_is_pinned_for_each_session(gateway, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2099, 1, 2)

    client, answer = gateway("harmony", record="sessions"), "<|channel|>final<|message|>Six"
    episode = Episode(client).ask(answer)
    for module in (base, recording):
        monkeypatch.setattr(module, "datetime", Tomorrow)
    episode.ask(answer, replay="template")
    decode = models.files("harmony").vocabulary.decode
    assert "2099-01-02" not in decode(episode.prompts[1])
    assert "2099-01-02" in decode(Episode(client).ask(answer).prompts[0])


def test_forced_tokens_are_not_trained_on(client):
    episode = Episode(client)
    client.engine.play("<think>\nOne two three four five six", "Six")
    forced = episode.ask(thinking_token_budget=3).reply["choices"][0]["forced_token_indices"]
    (trajectory,) = episode.ask("Ten").trajectories()
    sampled = [id for at, id in enumerate(episode.outputs[0]) if at not in forced]
    assert forced
    assert trained(trajectory) == sampled + episode.outputs[1]
    assert episode.get("/calls/0")["spans"]["forced"] == [[forced[0], forced[-1] + 1]]


def test_a_retry_is_a_branch_that_trains_nothing_twice(client):
    episode = Episode(client).ask("One")
    before = episode.messages
    episode.ask("Two").messages = before
    first, second = episode.ask("Zwei").ask("Drei").trajectories()
    assert episode.chains() == [[0, 1], [2, 3]]
    assert trained(first) == episode.outputs[0] + episode.outputs[1]
    assert trained(second) == episode.outputs[2] + episode.outputs[3]
    branching = [second[name] for name in ("parent_trajectory", "parent_call", "diverged_at")]
    assert branching == [0, 1, len(episode.prompts[1])]


@pytest.mark.parametrize("change", ["edit", "compaction", "sub-agent"])
def test_a_changed_history_is_a_branch_that_says_where(client, change):
    episode = Episode(client).ask("One").ask("Two")
    main = episode.messages
    episode.messages = {
        "edit": [*main[:3], assistant("Edited"), main[4]],
        "compaction": [main[0], user("In short: one, two.")],
        "sub-agent": [system("You search."), user("Find it.")],
    }[change]
    episode.ask("Aside").ask("Further").messages = main
    first, second = episode.ask("Three").trajectories()
    assert episode.chains() == [[0, 1, 4], [2, 3]]
    at = second["diverged_at"]
    assert first["token_ids"][:at] == second["token_ids"][:at]
    assert first["token_ids"][at] != second["token_ids"][at]
    assert [call["diverged_at"] for call in episode.get()["calls"]] == [None, None, at, None, None]


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_is_a_branch_and_any_can_go_on(client, stream):
    episode = Episode(client)
    client.engine.play("One", [0.05, *sunset("qwen")], [0.1, "Three"])
    assert episode.post(n=3, stream=stream).status_code == 200
    episode.messages += [assistant("sunset"), user("More")]
    assert episode.post().status_code == 200
    assert episode.chains() == [[0], [1, 3], [2]]
    calls = episode.get()["calls"]
    assert [call["choice"] for call in calls] == [0, 1, 2, 0]
    assert [call["diverged_at"] for call in calls[1:3]] == [calls[0]["input_tokens"]] * 2


def test_an_aborted_call_is_marked_and_its_retry_goes_on_with_the_trajectory(client):
    episode = Episode(client).ask("One")
    client.engine.play(["Half an", 30.0])
    body = {"model": NAME, "messages": episode.messages, "stream": True}
    with client.http.stream("POST", f"{episode.prefix}/v1/chat/completions", json=body) as reply:
        next(line for line in reply.iter_lines() if " an" in line)
    wait_for(lambda: episode.get()["call_count"] == 2)
    (cut_short,) = episode.trajectories()
    assert cut_short["aborted"]
    assert cut_short["calls"][1]["finish_reason"] is None
    whole, aborted = episode.ask("Two").trajectories()
    assert episode.chains() == [[0, 2], [1]]
    assert (whole["aborted"], aborted["aborted"]) == (False, True)
    assert aborted["token_ids"][-2:] == models.encode("qwen", "Half an")
    assert trained(aborted) == []


def test_a_failure_is_recorded_only_if_something_was_sampled(client):
    episode = Episode(client)
    client.engine.play([Overloaded("Full.")], ["Half", GenerationFailed("Broken.")])
    assert episode.post().status_code == 429
    assert "error" in events_of(episode.post(stream=True))[-1]
    wait_for(lambda: client.status(f"/sessions/{episode.id}") == 200)
    assert [call["aborted"] for call in episode.get()["calls"]] == [True]


def test_a_session_that_is_deleted_under_its_agent_starts_again_and_says_so(client):
    episode = Episode(client).ask("One")
    assert client.http.delete(f"/sessions/{episode.id}").json()["deleted"]
    episode.prompts, episode.outputs = [], []
    (trajectory,) = episode.ask("Two").ask("Three").trajectories()
    assert trajectory["starts_midway"]
    assert episode.get()["starts_midway"]


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_of_calls_trains_each_sampled_token_once(client, seed):
    chance, episode = random.Random(seed), Episode(client, tools=[WEATHER])
    histories = [episode.messages]
    for _ in range(25):
        episode.messages = list(chance.choice(histories))
        if chance.random() < 0.2:
            episode.messages[chance.randrange(len(episode.messages))] = user("Edited")
        script = chance.choice([[CALL], ["One"], ["One two"], sunset("qwen"), ["sunset"]])
        fields = chance.choice([{}, {}, {"n": 2}, {"replay": "template"}, {"max_tokens": 1}])
        histories.append(episode.ask(*script, **fields).messages)
    trajectories = episode.trajectories()
    assert sum(len(trained(each)) for each in trajectories) == sum(map(len, episode.outputs))
    sequences = [prompt + own for prompt, own in zip(episode.prompts, episode.outputs, strict=True)]
    for call, prompt in zip(episode.get()["calls"][1:], episode.prompts[1:], strict=True):
        shared = [len(commonprefix([prompt, each])) for each in sequences[: call["index"]]]
        assert call["shared_tokens"] == shared[call["parent"]] == max(shared)


def test_a_step_stores_what_is_new_and_not_its_history(client):
    episode, sizes = Episode(client, tools=[WEATHER]), []
    for _ in range(21):
        sizes.append(episode.ask(CALL).get()["bytes"])
    assert sizes[20] - sizes[15] < 1.05 * (sizes[6] - sizes[1])


def test_the_same_ids_with_another_image_are_a_branch(gateway):
    episode = Episode(gateway(vision.folder(), record="sessions"))
    episode.messages = [user([vision.image(vision.picture("red"))])]
    episode.ask("One").ask("Two").messages[0] = user([vision.image(vision.picture("blue"))])
    assert [each["images"] for each in episode.ask("Three").trajectories()] == [1, 1]
    assert episode.chains() == [[0, 1], [2]]
    episode.messages = episode.messages[:1]
    episode.ask("One")
    episode.messages = [user([vision.image(vision.picture("green"))])]
    differences = [call["differs_in"] for call in episode.ask("One").get()["calls"]]
    assert differences == [None, None, "images", "length", "images"]
