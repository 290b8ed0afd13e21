import json

import pytest

from tests.golden.cases import cases, model_of, request_of
from tests.support import models
from tests.support.replies import answer

pytestmark = pytest.mark.golden


def expected(case):
    wanted = case["expect"]
    calls = [(call["name"], call["arguments"]) for call in wanted["tool_calls"]]
    return wanted["reasoning"], wanted["content"], calls, wanted["finish_reason"]


@cases("outputs/*.jsonl")
@pytest.mark.parametrize("chunks", [None, [1 << 20]], ids=["split at every token", "whole"])
def test_the_output_is_parsed_as_expected(case, chunks, gateway):
    client = gateway(model_of(case))
    client.engine.play(case["token_ids"], chunks=chunks)
    got = answer(client, **request_of(case), max_tokens=len(case["token_ids"]))
    calls = [(name, json.loads(arguments)) for name, arguments in got["calls"]]
    assert (got["reasoning"], got["content"], calls, got["finish_reason"]) == expected(case)
    assert "malformed" not in got


@cases("outputs/*.jsonl")
def test_the_python_api_parses_alike(case):
    got = models.chat_format(model_of(case)).parse(request_of(case), case["token_ids"])
    calls = [(call.name, json.loads(call.arguments)) for call in got.tool_calls]
    assert (got.reasoning, got.content, calls, got.finish_reason) == expected(case)
