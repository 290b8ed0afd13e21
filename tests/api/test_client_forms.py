"""The forms in which real clients and proxies send thinking switches, tools and text."""

import json

import pytest

from tests.support import models
from tests.support.gateway import events_of
from tests.support.requests import WEATHER, assistant, call, hermes, result, user

ADJUSTED = "x-tokenway-adjusted"
CHAT = "/v1/chat/completions"
NO_THOUGHT = "<think>\n\n</think>\n\n"
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Applies a patch."}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def render(family, **request):
    return models.chat_format(family).render({"messages": [user("Hi")], **request})


def own(**values):
    return {"chat_template_kwargs": values}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda on: {"enable_thinking": on},
        lambda on: {"think": on},
        lambda on: {"thinking": on},
        lambda on: {"reasoning": on},
        lambda on: {"reasoning": {"enabled": on}},
        lambda on: {"reasoning": {"effort": "high" if on else "none"}},
        lambda on: own(enable_thinking=str(on).lower()),
        lambda on: own(enable_thinking="on" if on else "Off"),
        lambda on: own(thinking={"type": "enabled" if on else "disabled"}),
        lambda on: {"thinking": {"enabled": on}},
        lambda on: {"reasoning": "enabled" if on else "disabled"},
        lambda on: {"reasoning": {"type": "enabled" if on else "disabled"}},
    ],
)
@pytest.mark.parametrize("on", [True, False])
def test_every_spelling_switches_thinking(spelling, on):
    rendered = render("v32", **spelling(on))
    assert rendered.prompt.endswith("｜><think>" if on else "｜></think>")
    assert rendered.adjusted == []


@pytest.mark.parametrize(
    ("fields", "thinks", "loser"),
    [
        ({"reasoning_effort": "medium", **own(enable_thinking=False)}, False, "reasoning_effort"),
        ({"enable_thinking": False, **own(enable_thinking=True)}, True, "enable_thinking"),
        (own(thinking=True, enable_thinking=False), False, "chat_template_kwargs.thinking"),
        ({"reasoning": {"effort": "low"}, "enable_thinking": False}, False, "reasoning.effort"),
    ],
)
def test_in_a_conflict_the_switch_nearest_to_the_template_wins(fields, thinks, loser):
    rendered = render("qwen", **fields)
    assert (not rendered.prompt.endswith(NO_THOUGHT), rendered.adjusted) == (thinks, [loser])


@pytest.mark.parametrize(
    ("family", "effort", "instead"),
    [("llama", "high", None), ("r1", "none", None), ("harmony", "none", "low")],
)
def test_a_switch_that_cannot_be_obeyed_is_reported(family, effort, instead):
    rendered = render(family, reasoning_effort=effort)
    assert rendered.adjusted == ["reasoning_effort"]
    assert rendered.prompt == render(family, reasoning_effort=instead).prompt


def test_a_reasoning_object_limits_and_hides_the_thought(gateway):
    client = gateway("qwen", "<think>\none two three four five six", "Done.")
    reply = client.chat(reasoning={"max_tokens": 2, "exclude": True})
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, "Done.")


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Ask."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Ask."}]}]},
        {"content": [{"type": "reasoning", "text": "Ask."}]},
        {"thinking": "Ask."},
        {"thinking": {"content": "Ask.", "signature": "x"}},
        {"reasoning": [{"type": "text", "text": "As"}, "k."]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Ask.", "signature": "x"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Ask."}]},
    ],
)
def test_past_reasoning_is_found_under_any_name(fields):
    def rendered(fields):
        turn = assistant(None, call("get_weather", {})) | fields
        return render("qwen", messages=[user("Hi"), turn, result("Sun")])

    assert "<think>\nAsk.\n</think>" in rendered(fields).prompt
    assert rendered(fields) == rendered({"reasoning_content": "Ask."})


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"ok \ud83d", "ok \ufffd"),
        (r"\udfff<|im_\udff9end|>", "\ufffd<|im_\ufffdend|>"),
        (r"\ud83d\ud83d\uDE00\ude00", "\ufffd😀\ufffd"),
        (r"\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
    ],
)
def test_half_a_character_is_replaced(gateway, sent, read):
    body = f'{{"messages": [{{"role": "user", "content": "{sent}"}}]}}'
    response = gateway("qwen").http.post(f"{CHAT}/render", content=body)
    assert response.json()["token_ids"] == render("qwen", messages=[user(read)]).token_ids
    assert response.headers[ADJUSTED] == "messages"
    refusal = gateway("qwen", strict=True).http.post(CHAT, content=body).json()["error"]
    assert "`messages[0].content` holds a lone surrogate" in refusal["message"]


def test_the_header_stays_short_and_holds_no_text_of_the_client(gateway):
    client = gateway("qwen")
    audio = user([{"type": "input_audio"}])
    assert len(client.try_chat(messages=[audio] * 500 + [user("Hi")]).headers[ADJUSTED]) < 1000
    body = json.dumps({"messages": [user("Hi")], "é\r\nx: y": "\ud83d"})
    assert client.http.post(CHAT, content=body).headers[ADJUSTED] == "body"


def deltas(client, **body):
    choices = [c for e in events_of(client.try_chat(stream=True, **body)) for c in e["choices"]]
    return [choice["delta"] for choice in choices[1:-1]], choices[-1]["finish_reason"]


def test_functions_are_answered_with_a_function_call(gateway):
    client = gateway("qwen", hermes("get_weather", city="Paris") * 2)
    functions = [WEATHER["function"]]
    choice = client.chat(functions=functions)["choices"][0]
    made = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (made, "function_call")
    assert "tool_calls" not in choice["message"]

    changes, reason = deltas(client, functions=functions)
    streamed = {key: "".join(c["function_call"].get(key, "") for c in changes) for key in made}
    assert (streamed, reason) == (made, "function_call")

    answer = {"role": "function", "name": "get_weather", "content": "Sun"}
    older = render("harmony", messages=[user("Hi"), choice["message"], answer], functions=functions)
    turn = assistant(None, call(*made.values()))
    assert older == render("harmony", messages=[user("Hi"), turn, result("Sun")], tools=[WEATHER])

    client.chat(functions=functions, function_call={"name": "get_weather"})
    assert client.engine.requests[-1].grammar is not None


def test_a_custom_tool_takes_free_text(gateway):
    text = '+ a "line"\n'
    client = gateway("qwen", hermes("patch", input=text) + hermes("get_weather", city="Rome"))
    tools = [PATCH, WEATHER]
    reply = client.openai.chat.completions.create(
        model="test-model", messages=[user("Hi")], tools=tools
    )
    message = reply.choices[0].message
    assert [made.type for made in message.tool_calls] == ["custom", "function"]
    assert message.tool_calls[0].custom.input == text

    calls = [made for change in deltas(client, tools=tools)[0] for made in change["tool_calls"]]
    assert "".join(made["custom"]["input"] for made in calls if made["index"] == 0) == text

    history = [user("Hi"), message.model_dump(exclude_none=True)]
    assert hermes("patch", input=text) in render("qwen", messages=history, tools=tools).prompt


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_a_custom_tools_regex_binds_its_input_as_a_pattern_does(gateway, path):
    client = gateway("qwen")
    regex = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a|b"}}
    text = {"type": "string", "pattern": "^(?:a|b)$"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    for each in (
        {"type": "custom", "custom": {"name": "pick", "format": regex}},
        {"type": "function", "function": {"name": "pick", "parameters": schema, "strict": True}},
    ):
        client.ok(path, messages=[user("Hi")], tools=[each])
    custom, function = (repr(request.grammar) for request in client.engine.requests)
    assert custom == function != "None"


def test_only_the_allowed_tools_are_shown():
    allowed = {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert render("qwen", tools=[PATCH, WEATHER], tool_choice=choice) == render(
        "qwen", tools=[PATCH]
    )


def test_of_two_tools_with_one_name_the_last_counts():
    newer = {"type": "function", "function": {"name": "get_weather"}}
    rendered = render("qwen", tools=[WEATHER, newer])
    assert (rendered.prompt, rendered.adjusted) == (render("qwen", tools=[newer]).prompt, ["tools"])


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_request_whose_only_tool_is_hosted_is_refused(gateway, path):
    response = gateway("qwen").post(path, messages=[user("Hi")], tools=[SEARCH], max_tokens=9)
    assert (response.status_code, "invent" in response.text) == (400, True)


def declared(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def change(kind, **tool):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}


FOUND = [
    assistant([{"type": "tool_use", "id": "t", "name": "search", "input": {}}]),
    user(
        [
            {
                "type": "tool_result",
                "tool_use_id": "t",
                "content": [{"type": "tool_reference", "tool_name": "notes"}],
            }
        ]
    ),
]
HOSTED_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}


@pytest.mark.parametrize(
    ("history", "more_tools", "names"),
    [
        ([], [], ["search"]),
        ([], [HOSTED_SEARCH], ["search", "notes"]),
        (FOUND, [], ["search", "notes"]),
        ([change("addition", type="tool_reference", name="notes")], [], ["search", "notes"]),
        (
            [change("addition", type="tool_definition", definition=declared("new"))],
            [],
            ["search", "new"],
        ),
        ([*FOUND, change("removal", type="tool_reference", name="search")], [], ["notes"]),
    ],
)
def test_the_history_loads_and_withdraws_tools(gateway, history, more_tools, names):
    client = gateway("qwen")
    tools = [declared("search"), declared("notes", defer_loading=True), *more_tools]
    client.ok("/v1/messages", messages=[user("Hi"), *history], tools=tools, max_tokens=9)
    prompt = client.engine.model_format.vocabulary.decode(client.engine.requests[-1].prompt)
    lines = prompt.partition("<|im_end|>")[0].split("\n")[2:]
    assert [json.loads(line)["function"]["name"] for line in lines] == names


def test_what_a_hosted_tool_did_stays_in_the_history_as_text(gateway):
    client = gateway("qwen")
    page = {"type": "web_search_result", "title": "Tides", "encrypted_content": "AAAA"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "text", "text": "At nine."},
    ]
    messages = [user("When?"), assistant(blocks), user("Sure?")]
    response = client.post("/v1/messages", messages=messages, max_tokens=9)
    assert response.headers[ADJUSTED] == "messages[1].content"
    assert (
        '[server_tool_use: {"name": "web_search", "input": {"query": "tide"}}]\n'
        '[web_search_tool_result: {"content": [{"type": "web_search_result", "title": "Tides"}]}]\n'
        "At nine.<|im_end|>"
    ) in client.engine.model_format.vocabulary.decode(client.engine.requests[-1].prompt)
