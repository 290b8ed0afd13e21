"""What is done for a template that would refuse a conversation, or drop a part of it."""

import json
from dataclasses import replace
from itertools import product

import pytest

import tokenway
from tests.support import models
from tests.support.byte_models import byte_model
from tests.support.requests import (
    WEATHER,
    WHOLE_CALLS,
    assistant,
    call,
    hermes,
    result,
    system,
    user,
)
from tokenway.core.conversation import Conversation, Image, Message, Tool, ToolCall
from tokenway.core.events import fold
from tokenway.families import registries
from tokenway.formats import repairs
from tokenway.formats.repairs import CallWriter
from tokenway.offline import ChatFormat
from tokenway.parsers.declared_calls import call_formats, call_parser
from tokenway.parsers.output import Output
from tokenway.tokens.marks import OWN

PARIS, ROME = (
    call("get_weather", {"city": "Paris"}, "a"),
    call("get_weather", {"city": "Rome"}, "b"),
)
TURN = (
    "<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls %}({{ c.function.arguments.values() | join }}){% endfor %}"
)


def template(check="", turn=TURN):
    """Writes `<role>text(arguments)`, once `check` has had its say about the message `m`."""
    source = (
        "{% for t in tools or () %}[{{ t.function.name }}]{% endfor %}"
        f"{{% for m in messages %}}{check}{turn}{{% endfor %}}"
    )
    return byte_model({"</s>": True}, source, bos=None, stops=["</s>"])


def refusing(condition):
    return template(f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}")


def after(role):
    return f"not loop.first and loop.previtem.role == '{role}'"


@pytest.mark.parametrize(
    ("condition", "messages", "expected"),
    [
        (f"m.role == 'user' and {after('user')}", [user("A"), user("B")], "<user>A\n\nB"),
        (
            f"m.role == 'assistant' and {after('assistant')}",
            [user("A"), assistant("B"), assistant("C"), user("D")],
            "<user>A<assistant>B\n\nC<user>D",
        ),
        ("m.role == 'system'", [system("A"), user("B")], "<user>A<user>B"),
        ("loop.first and m.role == 'assistant'", [assistant("A")], "<user>Continue.<assistant>A"),
        (
            "not (m.content or m.tool_calls)",
            [user("A"), assistant(""), user("B")],
            "<user>A<assistant>[Empty]<user>B",
        ),
        (
            f"m.role == 'user' and {after('tool')}",
            [user("A"), assistant(None, PARIS), result("Sun", "a"), user("B")],
            "<user>A<assistant>(Paris)<tool>Sun<assistant>Understood.<user>B",
        ),
        (
            "m.tool_calls | length > 1",
            [user("A"), assistant("B", PARIS, ROME), result("Rain", "b"), result("Sun", "a")],
            "<user>A<assistant>B(Paris)<tool>Sun<assistant>(Rome)<tool>Rain",
        ),
        (
            f"m.role == 'tool' and {after('user')}",
            [user("A"), result("Sun")],
            "<user>A<user>Result of a tool call:\nSun",
        ),
        (
            "m.role == 'user' and not loop.first and loop.previtem.tool_calls",
            [user("A"), assistant(None, PARIS), user("B")],
            "<user>A<assistant>(Paris)<tool>[No result was given.]<user>B",
        ),
        (
            "m.role == 'tool'",
            [user("A"), assistant(None, PARIS), result("Sun", "a")],
            "<user>A<assistant>(Paris)<user>Result of the call to get_weather:\nSun",
        ),
    ],
)
def test_a_shape_that_the_template_refuses_is_rearranged(condition, messages, expected):
    model = refusing(condition)
    rendered = ChatFormat(model).render({"messages": messages})
    assert (rendered.prompt, rendered.adjusted) == (expected, ["messages"])
    ordinary = ChatFormat(model).render({"messages": [user("A"), assistant("B"), user("C")]})
    assert (ordinary.prompt, ordinary.adjusted) == ("<user>A<assistant>B<user>C", [])
    with pytest.raises(tokenway.InvalidRequest, match="The chat template refused"):
        ChatFormat(model, strict=True).render({"messages": messages})


def test_a_refusal_that_no_sample_foresaw_gets_the_plainest_form():
    model = refusing("m.tool_calls and m.tool_calls[0].function.arguments.city == 'Paris'")
    messages = [user("A"), assistant(None, PARIS), result("Sun", "a")]
    rendered = ChatFormat(model).render({"messages": messages})
    assert rendered.adjusted == ["messages"]
    assert rendered.prompt == (
        f"<user>A<assistant>{hermes('get_weather', city='Paris')}"
        "<user>Result of the call to get_weather:\nSun"
    )


def test_system_text_that_only_a_final_question_gets_is_kept_in_a_tool_loop():
    turn = (
        "{% if m.role != 'system' %}{% if loop.last and m.role == 'user' and not loop.first %}"
        f"{{{{ messages[0].content if messages[0].role == 'system' }}}}{{% endif %}}"
        f"{TURN}{{% endif %}}"
    )
    model = template(turn=turn)
    request = {"messages": [system("S"), user("A"), assistant(None, PARIS), result("Sun", "a")]}
    assert ChatFormat(model).render(request).prompt == "<user>S\n\nA<assistant>(Paris)<tool>Sun"
    assert ChatFormat(model, strict=True).render(request).prompt.startswith("<user>A<")


def test_text_beside_a_bare_call_follows_its_result():
    messages = [user("A"), assistant("Checking.", PARIS), result("Sun", "a")]
    prompt = models.chat_format("llama").render({"messages": messages}).prompt
    assert "Sun\n\n[With this call, the assistant wrote: Checking.]<|eot_id|>" in prompt


def test_dropped_tools_are_declared_with_the_models_own_call_tokens():
    model, request = models.model("r1"), {"messages": [system("S"), user("A")], "tools": [WEATHER]}
    rendered = ChatFormat(model).render(request)
    example = WHOLE_CALLS["r1"].removeprefix("</think>").replace("get_weather", "TOOL_NAME")
    assert rendered.adjusted == ["tools"]
    assert json.dumps(WEATHER["function"]) in rendered.prompt
    assert example.replace("city", "PARAMETER").replace("Paris", "VALUE") in rendered.prompt
    assert rendered.token_ids == models.encode("r1", rendered.prompt)
    assert "get_weather" not in ChatFormat(model, strict=True).render(request).prompt


def test_a_model_that_knows_nothing_of_tools_is_told_how_to_call_them(gateway):
    written = hermes("get_weather", city="Paris")
    client = gateway(models.SMOL, written)
    response = client.try_chat(tools=[WEATHER])
    message = response.json()["choices"][0]["message"]
    assert response.headers["x-tokenway-adjusted"] == "tools"
    assert [made["function"] for made in message["tool_calls"]] == [PARIS["function"]]
    prompt = client.render(messages=[user("A"), message], tools=[WEATHER])["prompt"]
    assert f"<|im_start|>assistant\n{written}<|im_end|>" in prompt


def test_a_thought_that_cannot_be_continued_is_left_out():
    request = {
        "messages": [user("A"), assistant(None, reasoning="So")],
        "continue_final_message": True,
    }
    rendered = models.chat_format("r1").render(request)
    assert rendered.prompt.endswith("<｜User｜>A<｜Assistant｜><think>\n")
    assert rendered.adjusted == ["messages"]


def test_an_image_in_a_result_follows_it_if_only_users_can_show_images():
    source = (
        "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' and m.role == 'user' else p.text }}"
        "{% endfor %}{% endif %}{{ m.tool_calls or '' }}{% endfor %}"
    )
    model = byte_model(
        {"</s>": True, "<image>": True},
        source,
        bos=None,
        stops=["</s>"],
        config={"vision_config": {}},
    )
    messages = (
        Message("user", ("A",)),
        Message("assistant", calls=(ToolCall.of("a", "f", {}),)),
        Message("tool", (Image(""), "Sun"), call_id="a"),
    )
    text = model.write(replace(Conversation(messages), repairs="known"))
    assert text.endswith("<tool>[The image follows.]\nSun<user><image>")


@pytest.mark.parametrize("name", sorted(registries.TOOL_PARSERS))
def test_a_call_that_is_written_in_a_format_is_read_back_by_it(name):
    files = models.files("qwen")
    values = {"flag": True, "items": ["a", "b"], "more": {"n": 1}, "text": "two words"}
    types = {"flag": "boolean", "items": "array", "more": "object", "text": "string"}
    schemas = {key: {"type": kind} for key, kind in types.items()}
    schemas["more"]["properties"] = {"n": {"type": "integer"}}
    tool = Tool({"name": "f", "parameters": {"type": "object", "properties": schemas}})
    for form in call_formats(registries.TOOL_PARSERS[name])[:1]:
        text = CallWriter(form, files.guard).block([ToolCall.of("a1B2c3D4e", "f", values)])
        out = Output(files.vocabulary)
        parser = call_parser(form)(out, [tool])
        parser.feed(files.vocabulary.to_symbols(text.replace(OWN, "")))
        parser.finish(cut_off=False)
        assert [json.loads(made.arguments) for made in fold(out.take()).tool_calls] == [values]


@pytest.mark.parametrize("repair", [repairs.stray_results_as_user, repairs.add_missing_results])
def test_a_history_that_passes_for_well_paired_needs_no_repair(repair, monkeypatch):
    a, b = (ToolCall.of(id, "f", {}) for id in "ab")
    kinds = [
        Message("user"),
        *(Message("assistant", calls=calls) for calls in [(), (a,), (a, b), (a, a)]),
        *(Message("tool", call_id=id) for id in "ab"),
    ]
    histories = [Conversation(each) for n in range(1, 5) for each in product(kinds, repeat=n)]
    quick = list(map(repair, histories))
    monkeypatch.setattr(repairs, "_is_well_paired", lambda messages: False)
    assert quick == list(map(repair, histories))
