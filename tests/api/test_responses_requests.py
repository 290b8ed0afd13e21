"""What /v1/responses translates, adjusts and refuses."""

import base64

import pytest

from tests.support import vision
from tests.support.requests import WEATHER, assistant, call, dsml, result, tool, user
from tests.support.responses import (
    CITY,
    FILES,
    PATH,
    THINK,
    TOOL,
    adjusted,
    prompt,
    refusal,
    respond,
    result_of,
    stream,
)

NOTES = {"type": "function", **tool("list_notes")["function"]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find more tools."}
WEB = {"type": "web_search"}
CALL = {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": "{}"}
PICTURE = {"type": "input_image", "image_url": vision.data_url(vision.picture("red"))}


def file(data, kind="text/plain"):
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "input_file", "filename": "a.txt", "file_data": url}


def sent(client, **body):
    """What the engine gets for a request that is served as it is."""
    assert adjusted(client.post(PATH, **{"input": "Hi", "stream": True, **body})) == []
    request = client.engine.requests[-1]
    return request.prompt, request.sampling, repr(request.grammar)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": 5}, {"max_output_tokens": 5}),
        ({"max_completion_tokens": 5, "max_tokens": 5}, {"max_output_tokens": 5}),
        ({"system": [{"type": "text", "text": "Be brief."}]}, {"instructions": "Be brief."}),
        ({"reasoning_effort": "high"}, THINK),
        ({"enable_thinking": True}, THINK),
        ({"thinking": {"type": "enabled"}}, THINK),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
            {"text": {"format": {"type": "json_schema", "schema": CITY}}},
        ),
        (
            {"tools": [WEATHER], "tool_choice": {"function": {"name": "get_weather"}}},
            {"tools": [TOOL], "tool_choice": {"type": "function", "name": "get_weather"}},
        ),
        (
            {
                "tools": [{"name": "f", "input_schema": CITY}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            {
                "tools": [{"name": "f", "parameters": CITY}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        ),
        (
            {"functions": [WEATHER["function"]], "function_call": {"name": "get_weather"}},
            {"tools": [TOOL], "tool_choice": {"type": "function", "name": "get_weather"}},
        ),
        (
            {
                "input": None,
                "messages": [
                    user("Go"),
                    assistant(None, call("get_weather", {}, "c1")),
                    result("9°", "c1"),
                ],
            },
            {"input": [user("Go"), CALL, result_of("c1", "9°")]},
        ),
        (
            {"input": [user("Go"), CALL | {"arguments": {}}, result_of("c1", {"degrees": 9})]},
            {"input": [user("Go"), CALL, result_of("c1", '{"degrees":9}')]},
        ),
        (
            {"input": [{"type": None, "role": "user", "content": ["A", {"text": "B"}]}]},
            {"input": [user([{"type": "input_text", "text": text} for text in "AB"])]},
        ),
    ],
)
def test_another_spelling_is_the_same_request(gateway, theirs, ours):
    client = gateway("v32")
    assert sent(client, **theirs) == sent(client, **ours) != sent(client)


@pytest.mark.parametrize("field", ["stop", "stop_sequences"])
def test_a_stop_string_ends_the_text(gateway, field):
    assert respond(gateway("v32", "One. Two."), **{field: ["."]}).output_text == "One"


def test_a_final_message_can_be_continued(gateway):
    client = gateway("v32")
    sent(client, input=[user("Count"), assistant("One, two")], continue_final_message=True)
    assert prompt(client).endswith("One, two")


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("background", {"background": True}),
        ("context_management", {"context_management": [{"type": "compaction"}]}),
        ("top_logprobs", {"top_logprobs": 2, "logprobs": False}),
        ("text.verbosity", {"text": {"verbosity": "low"}}),
        ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
        ("reasoning.context", {"reasoning": {"context": "all_turns"}}),
        ("reasoning.summary", {"reasoning": {"summary": "concise"}}),
        (
            "add_generation_prompt",
            {
                "input": [user("A"), assistant("B")],
                "continue_final_message": True,
                "add_generation_prompt": True,
            },
        ),
        ("max_tokens", {"max_tokens": 1, "max_output_tokens": 9}),
        ("tools[0]", {"tools": [WEB], "tool_choice": "none"}),
        ("tools[1]", {"tools": [TOOL, {"type": "tool_search"}]}),
        ("tools[0]", {"tools": [FILES | {"tools": [TOOL, WEB]}]}),
        ("tools", {"tools": [FILES, {"type": "function", "name": "fs__stat"}]}),
    ],
)
def test_an_option_that_cannot_be_served_is_reported_or_strictly_refused(gateway, field, body):
    assert adjusted(gateway("v32").post(PATH, **{"input": "Hi", **body})) == [field]
    assert refusal(gateway("v32", strict=True), **body).status_code == 400


@pytest.mark.parametrize(("family", "effort"), [("llama", "high"), ("r1", "none")])
def test_an_effort_that_the_model_cannot_follow_is_reported(gateway, family, effort):
    response = gateway(family).post(PATH, input="Hi", reasoning={"effort": effort})
    assert adjusted(response) == ["reasoning.effort"]


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("conversation", {"conversation": "conv_1"}),
        ("prompt", {"prompt": {"id": "pmpt_1"}}),
        ("tools", {"tools": [WEB]}),
        ("tools", {"tools": [TOOL, WEB], "tool_choice": WEB}),
        ("tools", {"tools": [TOOL, WEB], "tool_choice": {"type": "allowed_tools", "tools": [WEB]}}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}),
        ("tools[0].name", {"tools": [{"type": "function"}]}),
        ("input", {"input": []}),
        ("input[0]", {"input": [5]}),
    ],
)
def test_a_request_without_a_useful_reply_is_refused_by_name(gateway, param, body):
    assert refusal(gateway("v32"), **body).param == param


@pytest.mark.parametrize(
    ("items", "shown", "fields"),
    [
        ([{"type": "web_search_call", "action": {"query": "herons"}}], "herons", ["input[1]"]),
        ([{"type": "mcp_call", "name": "count", "output": "seven"}], "seven", ["input[1]"]),
        ([{"type": "shell_call_output", "output": [{"stdout": "a.py"}]}], "a.py", ["input[1]"]),
        ([{"type": "acme:memo", "text": "Mind the gap."}], "Mind the gap.", ["input[1]"]),
        ([{"type": "compaction", "encrypted_content": "gAAA"}], "a summary of", ["input[1]"]),
        ([{"type": "item_reference", "id": "msg_1"}], "not stored", ["input[1]"]),
        ([{"type": "reasoning", "encrypted_content": "tokenway:*"}], "Go", ["input[1]"]),
        ([user([{"type": "input_file", "file_id": "file-7"}]), user("So")], "file-7", ["input[1]"]),
        (
            [user([{"type": "input_image", "file_id": "file-7"}]), user("So")],
            "an image",
            ["input[1]"],
        ),
        (
            [user([{"type": "input_audio", "input_audio": {}}]), user("So")],
            "Left out: audio",
            ["input[1]"],
        ),
        ([{"role": "critic", "content": "Too long."}], "Too long.", ["input[1]"]),
        ([user([file(b"Seven herons.")])], "Seven herons.", []),
        ([CALL, result_of("c1", [file(b"Seven herons.")])], "Seven herons.", []),
        ([CALL, result_of("c1", [file(b"\0\xff", "application/zip")])], "Left out", ["input"]),
        ([CALL, result_of("c1", [PICTURE])], "Left out: an image", ["input"]),
        ([CALL, result_of("c1", None)], "get_weather", []),
        ([CALL | {"call_id": None}, result_of(None, "9°")], "9°", []),
        ([CALL | {"name": ""}, result_of("c1", "9°")], "9°", ["input"]),
    ],
)
def test_any_item_can_be_sent_and_the_conversation_goes_on(gateway, items, shown, fields):
    client = gateway("v32")
    for history in ([user("Go"), *items], [user("Go"), *items, assistant("So."), user("On")]):
        assert adjusted(client.post(PATH, input=history, tools=[TOOL]))[:1] == fields
        assert shown in prompt(client)


@pytest.mark.parametrize("family", ["v32", "qwen", "harmony", "llama", "mistral"])
def test_a_result_without_its_call_is_shown(gateway, family):
    client = gateway(family)
    client.ok(PATH, input=[user("Go"), result_of("gone", "Seven herons.")], tools=[TOOL])
    assert "Seven herons." in prompt(client)


def test_an_image_in_a_result_reaches_a_model_that_sees(gateway):
    client = gateway(vision.folder())
    client.ok(PATH, input=[user("Go"), CALL, result_of("c1", [PICTURE])])
    assert len(client.engine.requests[-1].images) == 1


def test_a_tool_search_that_the_client_runs_brings_tools_that_can_be_called(gateway):
    client = gateway("v32", dsml("tool_search", query="files"))
    [search] = stream(client, tools=[SEARCH])[-1]["response"]["output"]
    assert (search["type"], search["execution"]) == ("tool_search_call", "client")
    assert search["arguments"] == {"query": "files"}
    assert "Find more tools." in prompt(client)

    client.engine.play(dsml("fs__patch", input="BEGIN"))
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [FILES]}
    history = [user("Go"), search, found]
    [patch] = respond(client, tools=[SEARCH], input=history).output
    assert (patch.type, patch.namespace, patch.input) == ("custom_tool_call", "fs", "BEGIN")
    assert dsml("tool_search", query="files") in prompt(client)
    assert "<result>These tools can now be called: fs__stat, fs__patch." in prompt(client)


def update(**fields):
    return {"type": "configuration_update", **fields}


@pytest.mark.parametrize(
    ("items", "same"),
    [
        ([{"type": "additional_tools", "tools": [NOTES, TOOL]}], {"tools": [TOOL, NOTES]}),
        ([update(tools={"add": [{"definition": NOTES}]})], {"tools": [TOOL, NOTES]}),
        ([update(tools={"replace": [{"definition": NOTES}]})], {"tools": [NOTES]}),
        ([update(tools={"add": [{"definition": NOTES}], "remove": [TOOL]})], {"tools": [NOTES]}),
        (
            [
                update(tools={"add": [{"definition": FILES}]}),
                update(tools={"replace": [{"reference": {"type": "namespace", "name": "fs"}}]}),
            ],
            {"tools": [FILES]},
        ),
        ([update(reasoning={"effort": "high"})], {"tools": [TOOL], **THINK}),
        (
            [update(text={"format": {"type": "json_object"}})],
            {"tools": [TOOL], "text": {"format": {"type": "json_object"}}},
        ),
    ],
)
def test_tools_and_options_can_arrive_in_the_history(gateway, items, same):
    client = gateway("v32")
    assert sent(client, input=[*items, user("Hi")], tools=[TOOL]) == sent(client, **same)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_are_offered(gateway, mode):
    client = gateway("v32")
    choice = {"type": "allowed_tools", "mode": mode, "tools": [NOTES, WEB]}
    expected = sent(client, tools=[NOTES], tool_choice=mode)
    assert sent(client, tools=[TOOL, NOTES], tool_choice=choice) == expected
