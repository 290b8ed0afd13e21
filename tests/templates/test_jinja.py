import json
import shutil

import pytest
from transformers import AutoTokenizer

import tokenway
from tests.support import models
from tests.support.requests import WEATHER, assistant, call, result, system, tool, user


def render(family, *messages, strict=False, **fields):
    return models.chat_format(family, strict).render({"messages": list(messages), **fields})


def with_template(tmp_path, family, source):
    path = tmp_path / "template.jinja"
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    return models.chat_format(family, chat_template=str(path))


def test_the_ids_are_those_of_apply_chat_template():
    tools = [tool("f", 'größe < 5 & "x"', z="string", a="integer")]
    messages = [system(" Be brief. "), user("a < b"), assistant("ok"), user("é")]
    reference = AutoTokenizer.from_pretrained(models.folder("qwen"))
    expected = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert render("qwen", *messages, tools=tools).token_ids == expected["input_ids"]


def test_one_text_part_is_the_same_as_a_string():
    assert render("qwen", user([{"type": "text", "text": "Hi"}])) == render("qwen", user("Hi"))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_strict_and_null_fields_leave_the_ids_alone(family):
    noisy = {"type": "function", "function": {**WEATHER["function"], "strict": True, "extra": None}}
    assert render(family, user("Hi"), tools=[noisy]) == render(family, user("Hi"), tools=[WEATHER])


def test_a_tool_keeps_its_key_order_and_gains_nothing():
    function = {"parameters": {"properties": {"z": {}, "a": {}}}, "name": "f"}
    prompt = render("qwen", user("Hi"), tools=[{"type": "function", "function": function}]).prompt
    assert json.dumps({"type": "function", "function": function}) in prompt


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize(
    "history",
    [
        [user("Go")],
        [user("Hm"), assistant("Go")],
        [user("Hm"), assistant(None, call("f", {})), result("Go")],
    ],
)
def test_a_late_system_message_stays_in_place_before_the_opener(family, history):
    thinking = {"thinking": {"type": "adaptive"}}
    prompt = render(family, *history, system("Use metric"), **thinking).prompt
    before, _, after = prompt.partition("Use metric")
    assert "Go" in before
    assert before.count("<think>") <= before.count("</think>")
    endings = (
        render(family, *messages, **thinking).prompt[-7:] for messages in (history, [user("a")])
    )
    assert after.endswith(tuple(endings))


def test_a_system_message_between_users_stays_one_where_only_that_place_is_allowed(tmp_path):
    chat = with_template(
        tmp_path,
        "qwen",
        "{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first and loop.previtem.role == 'assistant' %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role[0] }}:{{ m.content }} {% endfor %}",
    )
    messages = [user("a"), system("b"), user("c"), assistant("d"), system("e"), user("f")]
    assert chat.render({"messages": messages}).prompt == "u:a s:b u:c a:d u:e\n\nf "


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_continued_message_ends_the_prompt(family):
    rendered = render(family, user("2+2?"), assistant("The sum is"), continue_final_message=True)
    assert rendered.prompt.endswith("The sum is")
    assert rendered.prompt.count("The sum is") == 1


def test_a_late_system_message_is_moved_with_a_report_and_never_by_a_strict_model():
    messages = [user("a"), assistant("b"), system("Use metric"), user("c")]
    reference = AutoTokenizer.from_pretrained(models.folder("r1"))
    own = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    usual, strict = render("r1", *messages), render("r1", *messages, strict=True)
    assert (usual.adjusted, strict.adjusted) == (["messages"], [])
    assert usual.token_ids != strict.token_ids == own
    assert render("qwen", *messages).adjusted == []


def test_a_prefill_is_trimmed_only_if_the_template_trims():
    history = (user("Go"), assistant("One, "))
    assert render("llama", *history, continue_final_message=True).prompt.endswith("One,")
    assert render("qwen", *history, continue_final_message=True).prompt.endswith("One, ")


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("arguments", ["", '{"path":"notes.t', "[1]"])
def test_broken_past_arguments_do_not_end_the_conversation(family, arguments):
    prompt = render(family, user("Go"), assistant(None, call("f", arguments)), result("no")).prompt
    assert arguments[-3:] in prompt


@pytest.mark.parametrize("family", ["qwen", "r1", "v32", "v4", "harmony"])
def test_results_in_reverse_order_are_paired_by_id(family):
    made = assistant(None, call("f", {"x": 1}, "a"), call("f", {"x": 2}, "b"))
    first, second = result("one", "a"), result("two", "b")
    assert render(family, user("Go"), made, second, first) == render(
        family, user("Go"), made, first, second
    )


def test_mistral_sees_ids_of_nine_characters():
    prompt = render(
        "mistral",
        user("Go"),
        assistant(None, call("f", {}, "call_long_id")),
        result("x", "call_long_id"),
    ).prompt
    short = prompt.partition("[TOOL_RESULTS]")[2][:9]
    assert short.isalnum()
    assert f'"id": "{short}"' in prompt


@pytest.mark.parametrize("family", ["qwen", "v32", "harmony"])
def test_past_reasoning_under_either_name_is_rendered_once(family):
    def prompt(**fields):
        made = assistant(None, call("f", {}), **fields)
        return render(family, user("Go"), made, result("x"), reasoning_effort="high").prompt

    assert (
        prompt(reasoning="zqz")
        == prompt(reasoning_content="zqz")
        == prompt(reasoning="zqz", reasoning_content="zqz")
    )
    assert prompt(reasoning="zqz").count("zqz") == 1


@pytest.mark.parametrize(
    ("family", "source", "expected"),
    [
        ("llama", "{{ bos_token }}{{ messages[0].content }}", 1),
        ("llama", "{{ messages[0].content }}", 1),
        ("llama", "{{ bos_token }}{{ bos_token }}{{ messages[0].content }}", 1),
        ("llama", "\n {{ bos_token }}{{ messages[0].content }}", 1),
        ("v32", "{{ bos_token }}{{ messages[0].content }}", 1),
        ("v32", "{{ messages[0].content }}", 1),
        ("harmony", "{{ messages[0].content }}", 0),
    ],
)
def test_there_is_one_bos_whoever_writes_it_if_the_model_uses_one(
    tmp_path, family, source, expected
):
    rendered = with_template(tmp_path, family, source).render({"messages": [user("ping")]})
    bos = models.FAMILIES[family].bos * expected
    assert rendered.prompt == f"{bos}ping"
    assert rendered.token_ids == models.encode(family, f"{bos}ping")


def test_a_bos_token_that_opens_every_turn_is_not_added_to_raw_text():
    assert models.model(models.SMOL).bos.value is None


def test_a_template_saved_on_windows_reads_like_a_clean_one(tmp_path):
    saved = "\ufeff" + models.template("chatml").replace("\n", "\r\n")
    request = {"messages": [user("Hi")], "tools": [WEATHER]}
    assert with_template(tmp_path, "qwen", saved).render(request) == models.chat_format(
        "qwen"
    ).render(request)


@pytest.mark.parametrize(
    ("source", "cause"), [("a\n{% if %}", "line 2"), ("hi".encode("utf-16"), "UTF-8")]
)
def test_an_unreadable_template_is_a_setup_error(tmp_path, source, cause):
    with pytest.raises(tokenway.SetupError, match=cause):
        with_template(tmp_path, "qwen", source)


@pytest.mark.parametrize(
    "source",
    ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ messages[0].__class__.x }}"],
)
def test_templates_run_sandboxed(tmp_path, source):
    with pytest.raises(tokenway.InvalidRequest, match="unsafe"):
        with_template(tmp_path, "qwen", source).render({"messages": [user("Hi")]})


def test_a_refusal_names_the_message():
    two_calls = assistant(None, call("f", {}, "a"), call("f", {}, "b"))
    with pytest.raises(tokenway.InvalidRequest, match="One call at a time") as refusal:
        render(
            "llama",
            user("a"),
            assistant("b"),
            user("c"),
            two_calls,
            result("1", "a"),
            result("2", "b"),
            strict=True,
        )
    assert refusal.value.param == "messages[3]"


def test_the_template_may_be_in_tokenizer_config_and_have_a_variant_for_tools(tmp_path):
    folder = shutil.copytree(models.folder("qwen"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(tokenway.SetupError, match="Give one as `chat_template`"):
        tokenway.load(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": name, "template": name} for name in ("default", "tool_use")]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    chat = tokenway.load(folder)
    assert chat.render({"messages": [user("Hi")]}).prompt == "default"
    assert chat.render({"messages": [user("Hi")], "tools": [WEATHER]}).prompt == "tool_use"


@pytest.mark.parametrize("family", ["qwen", "r1", "v32"])
def test_several_thoughts_at_the_start_of_a_past_answer_count_as_one(family):
    def prompt(answer):
        return render(family, user("Rain?"), assistant(answer), user("Later?")).prompt

    assert prompt("<think>a</think>\n<think>b</think>No.") == prompt("<think>a\nb</think>No.")
    assert "No <think>b</think> tags." in prompt("<think>a</think>No <think>b</think> tags.")
