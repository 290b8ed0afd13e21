import json
import time
from uuid import uuid4

import pytest

from tests.support import models
from tests.support.byte_models import byte_model
from tests.support.gateway import Client
from tests.support.replay import OneTurn
from tests.support.requests import THINK, WEATHER, assistant, dsml, hermes, result, user
from tests.support.sessions import sunset
from tokenway.core.conversation import Conversation, Message
from tokenway.core.events import Content, fold
from tokenway.pipeline.replay import Replay

CALLS = {
    "v32": ("Why</think>" + dsml("get_weather", city="Paris"), THINK),
    "v4": ("Why</think>" + dsml("get_weather", "tool_calls", city="Paris"), {}),
    "qwen": (
        "<think>\nWhy\n</think>\n\n" + hermes("get_weather", city="Paris").replace(": ", ":"),
        {},
    ),
    "harmony": (
        "<|channel|>analysis<|message|>Why<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.get_weather json<|message|>{"city":"Paris"}<|call|>',
        {},
    ),
    "llama": ('<|python_tag|>{"name":"get_weather","parameters":{"city":"Paris"}}', {}),
}
CALLS |= {"qwen3": CALLS["qwen"], "deepseek-v3.2": CALLS["v32"], "gpt-oss": CALLS["harmony"]}
FAMILIES = [
    name if name in models.FAMILIES else pytest.param(name, marks=pytest.mark.golden)
    for name in CALLS
]


class Dialogue:
    """A client that drops reasoning and respaces arguments."""

    def __init__(self, client, **fields):
        self.client, self.fields = client, fields
        self.messages = [user(f"Question {uuid4()}")]

    def ask(self, *script, **fields):
        self.client.engine.play(list(script))
        reply = self.client.chat(
            messages=self.messages, return_token_ids=True, **self.fields, **fields
        )
        (choice,) = reply["choices"]
        self.sampled = choice["token_ids"]
        self.sequence = reply["prompt_token_ids"] + self.sampled
        self.replayed = reply["usage"]["prompt_tokens_details"].get("replayed_tokens")
        calls = choice["message"].get("tool_calls", [])
        for call in calls:
            call["function"]["arguments"] = json.dumps(
                json.loads(call["function"]["arguments"]), indent=1
            )
        self.messages.append(assistant(choice["message"]["content"], *calls))
        self.messages += [result("Sunny", call["id"]) for call in calls] or [user("More")]
        return self

    def render(self, **fields):
        return self.client.render(messages=self.messages, **self.fields, **fields)

    def is_extended(self, **fields):
        return self.render(**fields)["token_ids"][: len(self.sequence)] == self.sequence

    def is_rendered_afresh(self, family):
        fresh = models.chat_format(family).render({"messages": self.messages, **self.fields})
        rendered = self.render()
        return rendered["token_ids"] == fresh.token_ids and rendered["replayed_tokens"] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_of_a_tool_loop_extends_the_last(gateway, family):
    script, fields = CALLS[family]
    dialogue, total = Dialogue(gateway(family, replay=True), tools=[WEATHER], **fields), 0
    for _ in range(4):
        expected = dialogue.render()["token_ids"]
        dialogue.ask(script)
        assert dialogue.sequence[: len(expected)] == expected
        assert dialogue.replayed == total
        total += len(dialogue.sampled)
        assert dialogue.is_extended()
        # What follows the replayed ids is exactly what the template writes after a turn.
        rest = dialogue.render()["token_ids"][len(dialogue.sequence) - 1 :]
        fresh = models.chat_format(family).render(
            {"messages": dialogue.messages, **dialogue.fields}
        )
        assert fresh.token_ids[-len(rest) :] == rest
        assert "Sunny" in models.files(family).vocabulary.decode(rest)


@pytest.mark.parametrize("family", ["v32", "llama", "mistral"])
def test_an_unusual_tokenisation_is_kept(gateway, family):
    assert Dialogue(gateway(family, replay=True)).ask(*sunset(family)).is_extended()
    assert not Dialogue(gateway(family)).ask(*sunset(family)).is_extended()


def test_a_reply_that_ran_out_of_tokens_is_kept_and_closed(gateway):
    dialogue = Dialogue(gateway("llama", replay=True)).ask(*sunset("llama"), max_tokens=3)
    assert dialogue.is_extended()
    assert "sunset<|eot_id|>" in dialogue.render()["prompt"]


def test_harmonys_return_token_becomes_end_in_history(gateway):
    dialogue = Dialogue(gateway("harmony", replay=True)).ask(
        "<|channel|>final<|message|>", *sunset("harmony")
    )
    expected = dialogue.sequence[:-1] + models.encode("harmony", "<|end|>")
    assert dialogue.render()["token_ids"][: len(expected)] == expected


@pytest.mark.parametrize("family", ["qwen", pytest.param("qwen3", marks=pytest.mark.golden)])
def test_a_loop_with_thinking_switched_off_is_extended_too(gateway, family):
    dialogue = Dialogue(gateway(family, replay=True), tools=[WEATHER], reasoning_effort="none")
    for _ in range(3):
        assert dialogue.ask(hermes("get_weather", city="Paris")).is_extended()


@pytest.mark.parametrize("edit", [{"content": "Edited"}, {"reasoning": "Edited"}])
def test_an_edited_turn_is_rendered_afresh(gateway, edit):
    dialogue = Dialogue(gateway("v32", replay=True), tools=[WEATHER], **THINK)
    dialogue.ask(CALLS["v32"][0]).ask(CALLS["v32"][0])
    dialogue.messages[1]["reasoning"] = "Why"
    assert dialogue.is_extended()
    dialogue.messages[1] |= edit
    assert dialogue.is_rendered_afresh("v32")


@pytest.mark.parametrize(("family", "opening"), [("v32", ""), ("qwen", "<think>")])
def test_a_turn_that_the_template_rewrites_is_kept_only_on_request(gateway, family, opening):
    dialogue = Dialogue(gateway(family, replay=True), **THINK).ask(f"{opening}Why</think>Six")
    assert dialogue.is_rendered_afresh(family)
    rendered = dialogue.render()
    at = rendered["replay_diverged_at"]
    assert rendered["token_ids"][:at] == dialogue.sequence[:at]
    assert rendered["token_ids"][at] != dialogue.sequence[at]
    assert dialogue.is_extended(replay="append_only")
    assert dialogue.ask(f"{opening}Again</think>Ten", replay="append_only").is_extended(
        replay="append_only"
    )
    assert dialogue.is_rendered_afresh(family)


def test_samples_that_look_alike_are_told_apart_or_not_guessed(gateway):
    client = gateway("v4", replay=True)
    first, second = Dialogue(client, tools=[WEATHER]), Dialogue(client, tools=[WEATHER])
    second.messages = list(first.messages)
    first.ask(CALLS["v4"][0])
    second.ask("Other " + CALLS["v4"][0])
    assert first.is_extended()
    assert second.is_extended()
    first.messages[1]["tool_calls"][0]["id"] = first.messages[2]["tool_call_id"] = "renamed"
    assert first.is_rendered_afresh("v4")


def test_nothing_is_shared_across_api_keys(gateway):
    client = gateway("llama", replay=True, api_key=["one", "two"])
    dialogue = Dialogue(client).ask(*sunset("llama"))
    assert dialogue.is_extended()
    dialogue.client = Client(client.port, "two")
    assert dialogue.is_rendered_afresh("llama")


def test_turns_are_forgotten_in_time(gateway):
    dialogue = Dialogue(gateway("llama", replay=True, replay_ttl=0.05)).ask(*sunset("llama"))
    time.sleep(0.1)
    assert dialogue.is_rendered_afresh("llama")


def test_the_oldest_turns_make_way_when_memory_is_full(gateway):
    client = gateway("llama", replay=True, replay_bytes=5000)
    dialogues = [Dialogue(client).ask(*sunset("llama")) for _ in range(6)]
    assert dialogues[0].is_rendered_afresh("llama")
    assert dialogues[-1].is_extended()


def test_typed_markers_stay_text_after_a_replayed_turn(gateway):
    dialogue = Dialogue(gateway("llama", replay=True)).ask(*sunset("llama"))
    dialogue.messages[-1] = user("a<|eot_id|>b")
    assert dialogue.is_extended()
    assert dialogue.render()["token_ids"].count(dialogue.sampled[-1]) == 3


ROLE_TOKENS = """
{%- for message in messages %}{{ '<|' + message.role + '|>' + message.content }}{% endfor %}
{{- '<|assistant|>' if add_generation_prompt }}"""


@pytest.mark.parametrize("append_only", [False, True])
@pytest.mark.parametrize("role", ["user", "tool", "system"])
def test_a_stop_token_that_opens_the_next_turn_follows_that_turns_role(role, append_only):
    model = byte_model("<|assistant|> <|system|>", ROLE_TOKENS, stops=["<|user|>", "<|tool|>"])
    replay, memory, question = Replay(model), OneTurn(), Message("user", ("Hi",))
    first = replay.build(Conversation((question,)), "", memory, append_only=False)
    sampled = model.encoder.encode("Hello<|user|>")
    memory.sample = replay.sample(first.origin, first.ids, sampled, fold([Content("Hello")]), False)
    memory.sequence = first.ids + sampled
    history = Conversation((question, Message("assistant", ("Hello",)), Message(role, ("More",))))
    second = replay.build(history, "", memory, append_only=append_only)
    expected = f"<|user|>Hi<|assistant|>Hello<|{role}|>More<|assistant|>"
    assert model.vocabulary.decode(second.ids) == expected
    assert bool(second.replayed_spans) == (role != "system")
