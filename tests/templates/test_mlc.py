import json
import re
import shutil

import pytest

import tokenway
from tests.support import models
from tests.support.replies import answer
from tests.support.requests import WEATHER, assistant, call, user

VICUNA = {
    "system_message": "A chat.",
    "system_template": "{system_message} ",
    "roles": {"user": "USER", "assistant": "ASSISTANT"},
    "seps": [" ", "</s>"],
    "role_content_sep": ": ",
    "role_empty_sep": ":",
}
HISTORY = {"messages": [user("Hi"), assistant("Hello."), user("Bye")]}
PROMPT = "<s>A chat. USER: Hi ASSISTANT: Hello.</s>USER: Bye ASSISTANT:"


def saved(tmp_path, content):
    path = tmp_path / "template.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(path)


def load(tmp_path, content):
    return models.chat_format("mistral", chat_template=saved(tmp_path, content))


@pytest.mark.parametrize(
    "content",
    [
        VICUNA,
        {"conv_template": VICUNA, "vocab_size": 1},
        json.dumps(VICUNA).encode("utf-8-sig"),
        json.dumps(VICUNA).encode("utf-16"),
    ],
    ids=["bare", "whole config", "BOM", "UTF-16"],
)
def test_a_conv_template_is_read_however_it_is_saved(tmp_path, content):
    assert load(tmp_path, content).render(HISTORY).prompt == PROMPT


def test_the_example_in_the_docs_gives_the_prompt_shown_there(tmp_path):
    page = (models.ROOT / "docs/models.md").read_text(encoding="utf-8")
    assert (
        load(tmp_path, re.search(r"```json\n(.*?)```", page, re.S)[1].encode())
        .render(HISTORY)
        .prompt
        == PROMPT
    )
    assert PROMPT in page


def test_a_folder_that_holds_one_uses_it(tmp_path):
    folder = shutil.copytree(models.folder("mistral"), tmp_path / "model")
    (folder / "mlc-chat-config.json").write_text(json.dumps({"conv_template": VICUNA}))
    assert tokenway.load(folder).render(HISTORY).prompt == PROMPT


@pytest.mark.parametrize("opening", ["{system_message} ", "<s>{system_message} "])
def test_prefix_ids_still_give_one_bos(tmp_path, opening):
    template = VICUNA | {
        "system_prefix_token_ids": models.encode("mistral", "<s>"),
        "system_template": opening,
    }
    assert load(tmp_path, template).render(HISTORY).token_ids == models.encode("mistral", PROMPT)


def test_preloaded_messages_come_first(tmp_path):
    template = VICUNA | {"messages": [["user", "Hi"], ["assistant", "Hello."]]}
    assert load(tmp_path, template).render({"messages": [user("Bye")]}).prompt == PROMPT


def test_a_typed_placeholder_is_not_filled_in(tmp_path):
    chat = load(tmp_path, VICUNA | {"system_template": "{function_string} "})
    prompt = chat.render({"messages": [user("{function_string}")], "tools": [WEATHER]}).prompt
    assert prompt.startswith('<s>[{"description": "Get the weather."')
    assert "USER: {function_string}" in prompt


def test_stop_strings_and_stop_ids_end_the_reply(tmp_path, gateway):
    (full_stop,) = models.encode("mistral", ".")
    path = saved(tmp_path, VICUNA | {"stop_str": ["USER:"], "stop_token_ids": [full_stop]})
    assert answer(gateway("mistral", "Fine USER: more", chat_template=path))["content"] == "Fine "
    assert answer(gateway("mistral", "Fine. More", chat_template=path))["content"] == "Fine"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (VICUNA | {"sepz": []}, "sepz"),
        (VICUNA | {"seps": ["a", "b", "c"]}, "seps"),
        (VICUNA | {"roles": {"user": "U"}}, "roles"),
        (VICUNA | {"stop_token_ids": ["2"]}, "stop_token_ids.0"),
        (VICUNA | {"messages": [["robot", "x"]]}, "messages"),
        ({"conv_template": "llama-2"}, "conv_template"),
        (b"{", "not valid JSON"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, content, named):
    with pytest.raises(tokenway.SetupError, match=named):
        load(tmp_path, content)


def test_past_calls_are_written_as_text(tmp_path):
    messages = [user("Go"), assistant(None, call("f", {})), user("x")]
    rendered = load(tmp_path, VICUNA).render({"messages": messages})
    assert 'ASSISTANT: <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>' in rendered.prompt
    assert rendered.adjusted == ["messages"]


def test_a_late_system_message_is_reported_or_strictly_refused(tmp_path):
    late = {"messages": [user("Hi"), {"role": "system", "content": "Be brief."}]}
    assert load(tmp_path, VICUNA).render(late).adjusted == ["messages"]
    strict = models.chat_format("mistral", True, chat_template=saved(tmp_path, VICUNA))
    with pytest.raises(tokenway.InvalidRequest, match="only first"):
        strict.render(late)
