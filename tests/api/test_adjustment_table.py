"""The table of adjustments in the reference, against the source and against real requests."""

import ast
import json
import re

import pytest

from tests.support import models
from tests.support.requests import WEATHER, assistant, tool, user

PAGE = (models.ROOT / "docs/reference/requests.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("| Subject | Field | Adjustment |")[2].partition("\n\n")[0]
NAMED = {
    name for row in TABLE.splitlines()[2:] for name in re.findall("`(.*?)`", row.split("|")[2])
}

SCHEMA = {"type": "object", "properties": {"a": {"type": "int"}}}
FUNCTIONS = [WEATHER, tool("tides")]
HOSTED = {"type": "web_search"}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
TALK = [user("Hi"), assistant("Ho")]
NAMELESS = {"type": "function_call", "call_id": "1"}
ON_CHAT = {
    "max_tokens": {"max_tokens": 10**7},
    "max_completion_tokens": {"max_completion_tokens": 10**7},
    "min_tokens": {"min_tokens": 9, "max_tokens": 3},
    "enable_thinking": {"enable_thinking": False},
    "reasoning_effort": {"reasoning_effort": "max"},
    "messages": {"messages": [user("\ud83d")]},
    "body": {"note": "\ud83d"},
    "messages[2].content": {"messages": [*TALK, user([AUDIO]), user("Hi")]},
    "messages[2].audio": {"messages": [*TALK, user("Hi") | {"audio": {"id": "1"}}, user("So")]},
    "messages[2].tool_calls": {"messages": [user("a"), user("b"), assistant("c", HOSTED)]},
    "messages[2].reasoning_content": {
        "messages": [user("a"), user("b"), assistant("c", reasoning="d", reasoning_content="e")]
    },
    "messages[2].tools[0]": {
        "messages": [*TALK, user("Hi") | {"tools": [HOSTED]}],
        "tools": FUNCTIONS,
    },
    "documents": {"documents": [{"text": "Fog"}]},
    "add_generation_prompt": {
        "messages": TALK,
        "continue_final_message": True,
        "add_generation_prompt": True,
    },
    "replay": {"replay": "append_only"},
    "tools": {"tools": [WEATHER, WEATHER]},
    "tools[2]": {"tools": [*FUNCTIONS, HOSTED]},
    "web_search_options": {"tools": FUNCTIONS, "web_search_options": {}},
    "tools[2].parameters.type": {
        "tools": [*FUNCTIONS, {"function": {"name": "f", "parameters": SCHEMA}}],
        "guided_regex": ".*",
    },
    "structured_outputs.whitespace_pattern": {"structured_outputs": {"whitespace_pattern": " "}},
    "structured_outputs.disable_any_whitespace": {
        "structured_outputs": {"disable_any_whitespace": True}
    },
    "top_logprobs": {"top_logprobs": 2, "logprobs": False},
    "typical_p": {"typical_p": 0.5},
    "n_predict": {"n_predict": 3, "max_tokens": 4},
    "extra_body": {"extra_body": {"seed": 1}, "seed": 2},
    "verbosity": {"verbosity": "low"},
}
ON_RESPONSES = {
    "max_output_tokens": {"max_output_tokens": 10**7},
    "reasoning.effort": {"reasoning": {"effort": "max"}},
    "input": {"input": [user("Hi"), NAMELESS, {"type": "function_call_output", "call_id": "1"}]},
    "input[3]": {"input": [*TALK, user("Hi"), {"type": "item_reference", "id": "msg_1"}]},
    "context_management": {"context_management": [{"type": "compaction"}]},
    "text.verbosity": {"text": {"verbosity": "low"}},
    "reasoning.mode": {"reasoning": {"mode": "pro"}},
    "reasoning.context": {"reasoning": {"context": "all_turns"}},
    "reasoning.summary": {"reasoning": {"summary": "concise"}},
    "background": {"background": True},
    "store": {"store": True},
}
ON_MESSAGES = {
    "output_config.effort": {"output_config": {"effort": "max"}},
    "mcp_servers": {"tools": FUNCTIONS, "mcp_servers": [{"name": "tides"}]},
    "tools[2].input_schema.type": {
        "tools": [*FUNCTIONS, {"name": "f", "input_schema": SCHEMA}],
        "guided_regex": ".*",
    },
    "container": {"container": "c1"},
    "system": {"system": [{"type": "guard", "text": "Be brief."}]},
    "output_config.task_budget": {"output_config": {"task_budget": {"total": 9}}},
}
EXAMPLES = {
    field: (path, usual | body)
    for path, usual, examples in [
        ("/v1/chat/completions", {"messages": [user("Hi")]}, ON_CHAT),
        ("/v1/responses", {"input": "Hi"}, ON_RESPONSES),
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 9}, ON_MESSAGES),
    ]
    for field, body in examples.items()
}
WITH_OTHER_MODELS_OR_STATE = {
    "include",
    "query",
    "reasoning",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "previous_response_id",
}
"""The tests of ranking, unread formats, chat, parameters and stored responses have these."""


def test_the_table_and_the_examples_name_the_same_fields():
    assert EXAMPLES.keys() | WITH_OTHER_MODELS_OR_STATE == NAMED


@pytest.mark.parametrize("field", EXAMPLES)
def test_a_field_of_the_table_is_reported_and_refused_if_strict(gateway, field):
    def post(*, strict):
        client = gateway("harmony", strict=strict, disable_stored_responses=True)
        path, body = EXAMPLES[field]
        return client.http.post(path, content=json.dumps(body))  # It escapes half a character.

    adjusted, refused = post(strict=False), post(strict=True)
    assert (adjusted.status_code, adjusted.headers.get("x-tokenway-adjusted")) == (200, field)
    assert refused.status_code == 400


def test_a_stored_response_that_is_asked_for_its_logprobs_reports_include(gateway):
    client = gateway("harmony")
    path = "/v1/responses/" + client.ok("/v1/responses", input="Hi")["id"]
    reply = client.http.get(path, params={"include": "message.output_text.logprobs"})
    assert (reply.status_code, reply.headers.get("x-tokenway-adjusted")) == (200, "include")


def test_each_field_that_the_source_reports_by_name_is_in_the_table():
    reported = {
        node.args[0].value
        for path in (models.ROOT / "server").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith("adjustments.add")
        and isinstance(node.args[0], ast.Constant)
    }
    assert "max_tokens" in reported
    assert reported <= NAMED
