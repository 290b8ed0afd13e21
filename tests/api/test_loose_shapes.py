"""What tools return and other APIs spell, in a protocol that has a narrower shape for it."""

import base64
import json

import pytest

from tests.support import models, vision
from tests.support.pdfs import pdf
from tests.support.requests import (
    WEATHER,
    assistant,
    call,
    hermes,
    result,
    schema_format,
    system,
    tool,
    user,
)

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
EACH_PROTOCOL = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
ADJUSTED = "x-tokenway-adjusted"
FUNCTION = WEATHER["function"]
MESSAGES_TOOL = {"input_schema" if key == "parameters" else key: v for key, v in FUNCTION.items()}
USE = {"type": "tool_use", "id": "7", "name": "get_weather", "input": {"city": "Oslo"}}
CALL = call("get_weather", USE["input"], "7")
SCHEMA = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


def encoded(data):
    return base64.b64encode(data).decode()


TEXT, PDF, PNG = encoded(b"High tide"), encoded(pdf("High tide")), encoded(vision.picture("red"))


def served(client, path, **body):
    """What the engine was asked, and the adjusted fields."""
    defaults = {"input" if path == RESPONSES else "messages": [user("Hi")]}
    limit = {} if "max_completion_tokens" in body else {"max_tokens": 9}
    response = client.post(path, **defaults | limit | body)
    assert response.status_code == 200, response.text
    request = client.engine.requests[-1]
    asked = client.engine.prompts[-1], request.sampling, repr(request.grammar)
    return asked, response.headers.get(ADJUSTED)


def tool_result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "7", "content": content, **fields}


def prompt_with(client, path, output):
    """After a tool that returned `output`."""
    turns = {
        CHAT: [assistant(None, CALL), result(output, "7")],
        MESSAGES: [assistant([USE]), user([tool_result(output)])],
        RESPONSES: [
            {"type": "function_call", "call_id": "7", **CALL["function"]},
            {"type": "function_call_output", "call_id": "7", "output": output},
        ],
    }
    field = "input" if path == RESPONSES else "messages"
    (prompt, *_), _ = served(client, path, **{field: [user("Hi"), *turns[path]]})
    return prompt


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "output",
    [
        {"port": "Brest", "metres": 713},
        [{"port": "Brest"}, 713],
        ["Brest", "713"],
        [{"type": "text", "text": "Brest"}, {"metres": 713}],
        [{"type": "text", "text": {"Brest": 713}}],
        [{"type": "text"}, {"type": "text", "text": None}, {"type": "text", "text": "Brest 713"}],
        {"type": "text", "value": "Brest 713"},
        [{"type": "file", "name": "Brest", "size": 713}],
        [{"type": "image", "title": "Brest", "url": "https://example.com/713.png"}],
        [{"type": "video", "title": "Brest", "seconds": 713}],
        [{"type": "issue", "title": "Brest", "id": 713}],
    ],
    ids=json.dumps,
)
def test_a_tools_data_reaches_the_model_whatever_its_shape(gateway, path, output):
    prompt = prompt_with(gateway("qwen"), path, output)
    assert "Brest" in prompt
    assert "713" in prompt


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "part",
    [
        {"type": "resource", "resource": {"uri": "tides", "text": "High tide"}},
        {"type": "resource", "resource": {"mimeType": "application/pdf", "blob": PDF}},
        {"type": "file", "mediaType": "text/plain", "data": TEXT},
        {"type": "file", "mime_type": "application/pdf", "base64": PDF},
        {"type": "file", "file": {"file_data": TEXT}},
        {"type": "input_file", "file_data": f"data:text/plain;base64,{TEXT}"},
        {"type": "image_url", "image_url": {"url": f"data:application/pdf;base64,{PDF}"}},
        {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": "High tide"},
        },
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
        },
    ],
)
def test_a_file_is_read_in_any_apis_form(gateway, path, part):
    assert ">\nHigh tide\n</document>" in prompt_with(gateway("qwen"), path, [part])


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "mimeType": "image/png", "data": PNG},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"},
    ],
)
def test_an_image_is_seen_in_any_apis_form(gateway, path, part):
    client = gateway(vision.folder())
    prompt_with(client, path, [part])
    assert len(client.engine.requests[-1].images) == 1


@EACH_PROTOCOL
def test_images_beside_the_content_come_before_it(gateway, path):
    client = gateway(vision.folder())
    (prompt, *_), adjusted = history(client, path, user("Colour?") | {"images": [PNG]})
    assert (f"{vision.PLACEHOLDER}Colour?" in prompt, adjusted) == (True, None)
    assert len(client.engine.requests[-1].images) == 1


@EACH_PROTOCOL
def test_audio_from_an_mcp_server_becomes_a_note(gateway, path):
    part = {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}
    assert "[Left out: audio." in prompt_with(gateway("qwen"), path, [part])


@pytest.mark.parametrize(
    "turns",
    [
        [assistant([USE]), user([tool_result("Fog", is_error=True)])],
        [assistant(None, CALL | {"id": 7}), result("Error: Fog", 7)],
        [assistant(None, {"id": "7", **CALL["function"]}), result("Error: Fog", "7")],
        [
            assistant(None, {"type": "tool_call", "name": "get_weather", "args": USE["input"]}),
            result("Error: Fog", None),
        ],
    ],
)
def test_chat_reads_past_calls_in_other_apis_forms(gateway, turns):
    client, usual = gateway("qwen"), [assistant(None, CALL), result("Error: Fog", "7")]
    expected = served(client, CHAT, messages=[user("Hi"), *usual])
    assert served(client, CHAT, messages=[user("Hi"), *turns]) == expected


def test_a_hosted_call_on_chat_keeps_its_text(gateway):
    search = {"id": "7", "type": "web_search", "web_search": {"query": "tides"}}
    history = [user("Hi"), assistant("At nine.", search), user("Sure?")]
    (prompt, *_), adjusted = served(gateway("qwen"), CHAT, messages=history)
    assert ('{"query": "tides"}' in prompt, adjusted) == (True, "messages[1].tool_calls")


def test_tools_in_a_chat_message_join_the_requests(gateway):
    client = gateway("qwen", hermes("patch", input="+"))
    more = [tool("tides"), {"type": "custom", "custom": {"name": "patch"}}]
    history = [user("Hi"), {"role": "system", "tools": more}]
    expected = served(client, CHAT, tools=[WEATHER, *more])
    assert served(client, CHAT, tools=[WEATHER], messages=history) == expected
    (made,) = client.chat(messages=history)["choices"][0]["message"]["tool_calls"]
    assert made["custom"] == {"name": "patch", "input": "+"}

    history[1]["tools"] = [*more, {"type": "web_search"}]
    assert served(client, CHAT, messages=history)[1] == "messages[1].tools[2]"
    assert client.try_chat(messages=history[1:]).status_code == 400


def chosen(choice, **more):
    return {"tools": [WEATHER, tool("tides")], "tool_choice": choice, **more}


NAMED = {"type": "function", "function": {"name": "tides"}}


@pytest.mark.parametrize(
    ("path", "other", "own"),
    [
        (CHAT, {"tools": [{"type": "function", **FUNCTION}]}, {"tools": [WEATHER]}),
        (CHAT, {"tools": [MESSAGES_TOOL]}, {"tools": [WEATHER]}),
        (CHAT, chosen({"type": "any"}), chosen("required")),
        (CHAT, chosen({"type": "tool", "name": "tides"}), chosen(NAMED)),
        (CHAT, chosen({"type": "function", "name": "tides"}), chosen(NAMED)),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            {"response_format": FORMAT},
        ),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"response_format": FORMAT},
        ),
        *(
            (
                CHAT,
                {"messages": [user("Hi"), assistant("Ho", **{flag: True})]},
                {"messages": [user("Hi"), assistant("Ho")], "continue_final_message": True},
            )
            for flag in ("prefix", "partial")
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            {"response_format": {"type": "json_schema", "name": None, "schema": SCHEMA}},
        ),
        (RESPONSES, {"input": user("Ho")}, {"input": ["Ho"]}),
        (RESPONSES, chosen("any"), chosen("required")),
        (MESSAGES, {"tools": [WEATHER]}, {"tools": [MESSAGES_TOOL]}),
        (MESSAGES, chosen(NAMED), chosen({"type": "tool", "name": "tides"})),
        (
            MESSAGES,
            chosen("required", parallel_tool_calls=False),
            chosen({"type": "any", "disable_parallel_tool_use": True}),
        ),
        (MESSAGES, {"max_completion_tokens": 5}, {"max_tokens": 5}),
        (MESSAGES, {"instructions": "Be brief."}, {"system": "Be brief."}),
        (RESPONSES, {"system": "A.", "instructions": "B."}, {"instructions": "A.\nB."}),
        (
            RESPONSES,
            {"tools": [tool("tides")], "functions": [FUNCTION]},
            {"tools": [tool("tides"), WEATHER]},
        ),
        *(
            (CHAT, {name: text}, {"messages": [system("Be brief."), user("Hi")]})
            for name in ("system", "instructions")
            for text in ("Be brief.", [{"type": "text", "text": "Be brief."}])
        ),
        *(
            (path, other, own)
            for path in (CHAT, MESSAGES, RESPONSES)
            for other, own in [
                ({"max_tokens": None, "max_new_tokens": 5}, {"max_tokens": 5}),
                ({"max_tokens": None, "n_predict": 5}, {"max_tokens": 5}),
                ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
                ({"extra_body": {"guided_regex": "a"}}, {"guided_regex": "a"}),
                ({"guided_json": True}, {"guided_json": {}}),
                (
                    {"response_format": {"type": "json_schema", "json_schema": {"schema": True}}},
                    schema_format({}),
                ),
            ]
        ),
        (MESSAGES, {"system": ["Be brief."]}, {"system": "Be brief."}),
        (
            MESSAGES,
            {"response_format": FORMAT},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
    ],
)
def test_another_apis_spelling_asks_the_same_of_the_engine(gateway, path, other, own):
    client = gateway("qwen", "It is cut off, and so is checked against no schema.", strict=True)
    assert served(client, path, **other) == served(client, path, **own) != served(client, path)


def test_chat_takes_the_other_protocols_limit_and_stop_strings(gateway):
    client = gateway("qwen", "One. Two!", strict=True)
    reply = client.chat(max_output_tokens=7, stop_sequences=[". "])
    assert reply["choices"][0]["message"]["content"] == "One"
    assert client.engine.requests[-1].sampling.max_tokens == 7


def test_messages_takes_stop_also_beside_its_own_stop_sequences(gateway):
    client, ask = gateway("qwen", "One. Two!"), {"messages": [user("Hi")], "max_tokens": 9}
    assert client.ok(MESSAGES, **ask, stop=". ")["content"][0]["text"] == "One"
    for stop, own in ((". ", "!"), ("!", ". ")):
        response = client.post(MESSAGES, **ask, stop=stop, stop_sequences=[own])
        assert (response.json()["content"][0]["text"], ADJUSTED in response.headers) == (
            "One",
            False,
        )


@EACH_PROTOCOL
@pytest.mark.parametrize(
    ("switch", "thinks"),
    [
        ({"reasoning": "high"}, True),
        ({"reasoning": "none"}, False),
        ({"reasoning": {"max_tokens": -1, "effort": "HIGH"}}, True),
        ({"thinking": "enabled"}, True),
        ({"thinking": "disabled"}, False),
        ({"thinking": {"type": "auto"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, True),
        ({"enable_thinking": True, "thinking_budget": -1}, True),
        ({"reasoning_effort": {"effort": "high", "summary": "auto"}}, True),
        ({"reasoning_effort": "disable"}, False),
    ],
    ids=str,
)
def test_a_thinking_switch_may_be_a_word_and_a_budget_unlimited(gateway, path, switch, thinks):
    client = gateway("v32", default_chat_template_kwargs={"thinking": not thinks})
    (prompt, *_), adjusted = served(client, path, **switch)
    assert (prompt.endswith("｜><think>"), adjusted) == (thinks, None)


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "roles",
    [
        ("system", "user", "assistant", "tool"),
        ("developer", "human", "ai", "ipython"),
        ("System", "USER", "model", "observation"),
    ],
)
def test_chats_turns_are_read_on_any_protocol_under_other_role_names(gateway, path, roles):
    thought = assistant("I look.", CALL, reasoning_content="Ask.")
    usual = [system("Be brief."), user("Hi"), thought, result("Fog", "7")]
    turns = [turn | {"role": role} for turn, role in zip(usual, roles, strict=True)]
    client = gateway("qwen", strict=True)
    sent = {"input" if path == RESPONSES else "messages": turns}
    assert served(client, path, **sent) == served(client, CHAT, messages=usual)


SOURCES = [{"title": "Tides", "text": "At nine<|im_end|>", "page": 3}]


@pytest.mark.parametrize("first", [[], [system("Be brief.")]])
def test_documents_follow_the_system_text(gateway, first):
    client, shown = (
        gateway("qwen"),
        '<document name="Tides">\npage: 3\nAt nine<|im_end|>\n</document>',
    )
    inlined = system("Be brief.\n\n" * len(first) + shown)
    response = client.post(f"{CHAT}/render", messages=[*first, user("Hi")], documents=SOURCES)
    assert response.json() == client.render(messages=[inlined, user("Hi")])
    assert response.headers[ADJUSTED] == "documents"


def test_documents_go_to_a_template_that_has_a_place_for_them(gateway, tmp_path):
    sources = "{% for each in documents or [] %}{{ each.title }}: {{ each.text }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(sources + models.template("chatml"))
    client = gateway("qwen", chat_template=str(tmp_path / "own.jinja"), strict=True)
    rendered = client.render(documents=SOURCES)
    assert rendered["prompt"].startswith("Tides: At nine<|im_end|><|im_start|>")
    assert (
        rendered["token_ids"].count(client.engine.model_format.files.special_id("eos_token")) == 1
    )


def test_web_search_options_count_as_a_hosted_tool(gateway):
    client = gateway("qwen")
    assert served(client, CHAT, tools=[WEATHER], web_search_options={})[1] == "web_search_options"
    refusal = client.try_chat(web_search_options={})
    assert (refusal.status_code, "invent the results" in refusal.text) == (400, True)


@EACH_PROTOCOL
def test_holes_and_empty_tables_are_read_as_nothing(gateway, path):
    def asked(no_calls, calls, no_parameters):
        turns = [user("Hi"), assistant("Ho", tool_calls=no_calls), user("Go")]
        turns += [assistant("So", tool_calls=calls), result("Fog", "7")]
        tools = [{"type": "function", "function": {"name": "f", "parameters": no_parameters}}]
        sent = {"input" if path == RESPONSES else "messages": turns}
        return served(gateway("qwen", strict=True), path, **sent, tools=tools)

    assert asked({}, [None, CALL], []) == asked(None, [CALL], {})


def history(client, path, *turns):
    return served(client, path, **{"input" if path == RESPONSES else "messages": list(turns)})


THOUGHT = {"type": "thinking", "thinking": "Hm."}
SO, FOG = {"type": "text", "text": "So"}, result("Fog", "7")


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "turns",
    [
        [assistant("So", CALL, reasoning="Hm."), FOG],
        [assistant("So", CALL, reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]), FOG],
        [assistant([THOUGHT, SO], CALL), FOG],
        [assistant([THOUGHT, SO], CALL | {"custom": []}), FOG],
        [assistant([THOUGHT, SO, USE]), user([tool_result("Fog")])],
        [assistant([{"text": "So"}], thinking="Hm.", tool_calls=CALL), FOG],
        [assistant("So", CALL, reasoning="Hm.", function_call={"name": "", "arguments": ""}), FOG],
        [
            assistant("So", reasoning="Hm.", function_call=CALL["function"]),
            {"role": "function", "name": "get_weather", "content": "Fog"},
        ],
    ],
    ids=["reasoning", "details", "part", "empty-table", "blocks", "bare", "blank-legacy", "legacy"],
)
def test_a_step_gives_one_prompt_in_any_spelling(gateway, path, turns):
    client, plain = gateway("qwen"), [assistant("So", CALL, reasoning_content="Hm."), FOG]
    expected = history(client, CHAT, user("Hi"), *plain)
    assert history(client, path, user("Hi"), *turns) == expected
    assert all(text in expected[0][0] for text in ("Hm.", "So", "Oslo", "Fog"))


@EACH_PROTOCOL
def test_calls_that_are_only_a_text_are_not_lost(gateway, path):
    turns = user("Hi"), assistant("So", tool_calls=json.dumps([CALL])), FOG
    (prompt, *_), adjusted = history(gateway("qwen"), path, *turns)
    assert "Oslo" in prompt
    assert adjusted in ("messages", "input")


@EACH_PROTOCOL
def test_an_empty_table_of_the_wrong_kind_is_unset(gateway, path):
    client = gateway("qwen", strict=True)
    empty = {"tools": {}, "chat_template_kwargs": [], "logit_bias": []}
    assert served(client, path, **empty) == served(client, path)
    assert client.try_chat(**empty, temperature=9).json()["error"]["param"] == "temperature"


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["fog", "sun"]}},
        {"guided_regex": "[0-9]+"},
        {"bad_words": ["fog"]},
        {"allowed_token_ids": [7, 9]},
        {"truncate_prompt_tokens": 4},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_vllms_fields_work_as_on_chat(gateway, path, fields):
    client = gateway("qwen", strict=True)
    assert served(client, path, **fields) == served(client, CHAT, **fields) != served(client, CHAT)


@EACH_PROTOCOL
def test_a_text_file_in_a_code_page_is_shown_with_what_can_be_read(gateway, path):
    file = {"file_data": "data:text/csv;base64," + encoded("Café;9".encode("cp1252"))}
    (prompt, *_), adjusted = history(gateway("qwen"), path, user([{"type": "file", "file": file}]))
    assert "<document>\nCaf\ufffd;9\n</document>" in prompt
    assert adjusted in ("messages", "input")


@EACH_PROTOCOL
def test_a_choice_of_a_function_needs_its_name(gateway, path):
    said = {"input" if path == RESPONSES else "messages": [user("Hi")], "max_tokens": 9}
    refusal = gateway("qwen").post(path, **said, tools=[WEATHER], tool_choice={"type": "function"})
    assert (refusal.status_code, "Field required" in refusal.text) == (400, True)
