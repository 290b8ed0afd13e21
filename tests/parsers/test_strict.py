"""Under `--strict` a call is delivered as it was written, or not at all."""

import json
import random

import pytest

from tests.parsers.test_drift import BOOK, OTHER_FORMATS, closers, every_format, plain_turns, split
from tests.parsers.test_formats import damaged
from tests.support import models
from tests.support.formats import CALLS, SAMPLES, TOOLS, model_of
from tests.support.parsing import calls, parse, whole_calls
from tests.support.replies import joined, summary
from tests.support.requests import WEATHER, hermes, tool, xml
from tokenway.core.conversation import Tool
from tokenway.core.events import fold
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import Start


def strictly(name, output, tools=TOOLS, **request):
    return parse(model_of(name), output, tools=tools, strict=True, **request)


def seen(reply):
    return reply.reasoning, reply.content, calls(reply), reply.finish_reason, reply.malformed


@every_format
def test_a_sound_turn_is_read_as_without_strict(name):
    model = model_of(name)
    ids = models.encode(model, SAMPLES[name].output)
    assert whole_calls(strictly(name, ids)) == CALLS
    assert seen(strictly(name, ids)) == seen(parse(model, ids, tools=TOOLS))
    cut = models.encode(model, SAMPLES[name].output.partition("ern")[0])
    assert seen(strictly(name, cut, cut_off=True)) == seen(
        parse(model, cut, tools=TOOLS, cut_off=True)
    )


@plain_turns
def test_a_call_in_another_format_stays_content(name):
    bare = [
        "book(to='Bern', seats=2, via=['Thun'])",
        json.dumps({"name": "book", "arguments": BOOK[1]}),
    ]
    own = {("hermes", "JSON in tags"), ("hermes", "nested arguments")}
    others = [text for form, text in OTHER_FORMATS.items() if (name, form) not in own]
    for text in others + bare[: 1 if name == "llama3_json" else 2]:
        reply = strictly(name, split(name)[0] + text)
        assert (reply.content, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


@every_format
def test_a_call_that_lacks_a_closing_tag_is_reported_and_not_delivered(name):
    output = SAMPLES[name].output
    for left, right in closers(name):
        if output[left:right] in ("<|end_message|>", "<|close|>message<|sep|>"):
            continue  # These close a message, whose call is whole.
        reply = strictly(name, output[:left] + output[right:])
        assert reply.malformed, output[left:right]
        assert len(whole_calls(reply)) == len(reply.tool_calls) < len(CALLS)
        assert "Bern" in reply.content or whole_calls(reply) == [BOOK]


@pytest.mark.parametrize(
    ("name", "output"),
    [
        *(
            ("hermes", f"<tool_call>\n{body}\n</tool_call>")
            for body in [
                '{"name": "f", "arguments": {\'a\': 1}}',
                '{"name": "f", "arguments": {"a": True}}',
                '{"name": "f", "arguments": {"a": 1,}}',
                '{"name": "f", "arguments": {"a": "x\ny"}}',
                '{"name": "f", "arguments": {"a": 1}',
                '{"name": "f", "arguments": {"a": 1}}}',
                '{"name": "f", "arguments": {}, "a": 1}',
                '{"name": "f", "arguments": "{\\"a\\": 1}"}',
                '{"name": "f", "arguments": null}',
                '{"name": "f", "parameters": {"a": 1}}',
                '{"name": "f"}',
                "f(a=1)",
            ]
        ),
        ("qwen3_coder", "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>"),
        ("qwen3_coder", "<tool_call>\n<function=f/>\n</tool_call>"),
        ("qwen3_coder", '<tool_call>\n<function=f>\n{"a": 1}\n</function>\n</tool_call>'),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}} {"name": "f", "arguments": {}}]'),
        ("llama4_pythonic", '[f(a="say "hi" now")]'),
        ("llama4_pythonic", "[f(1)]"),
        ("llama4_pythonic", "[f(a={b: 1})]"),
        ("gemma4", '<|tool_call>call:f(a=<|"|>x<|"|>)<tool_call|>'),
        ("gemma4", '<|tool_call>call:f{a:"x"}<tool_call|>'),
    ],
)
def test_broken_markup_of_its_own_is_content_and_is_reported(name, output):
    reply = strictly(name, output, [tool("f", a={})])
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (output, [], "stop")
    assert reply.malformed


@pytest.mark.parametrize(
    ("name", "output", "schema", "arguments"),
    [
        ("hermes", hermes("f", input={"a": 1}), "integer", {"input": {"a": 1}}),
        ("hermes", hermes("f", b=1), {"type": "object", "properties": {"b": {}}}, {"b": 1}),
        ("hermes", hermes("f", a="[1]"), "array", {"a": "[1]"}),
        ("llama4_pythonic", '[f(a="1")]', "integer", {"a": "1"}),
        ("gemma4", '<|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|>', "integer", {"a": "1"}),
        ("qwen3_coder", xml(a="['x']"), "array", {"a": "['x']"}),
        ("qwen3_coder", xml(a="one"), "integer", {"a": "one"}),
    ],
)
def test_arguments_are_neither_moved_nor_given_another_type(name, output, schema, arguments):
    assert whole_calls(strictly(name, output, [tool("f", a=schema)])) == [("f", arguments)]


def test_a_call_in_a_thought_stays_reasoning():
    reply = strictly("hermes", f"<think>So: {hermes('now')}")
    assert (reply.reasoning, reply.tool_calls) == (f"So: {hermes('now')}", [])
    assert reply.malformed == ["unclosed_reasoning"]


def test_a_stop_token_may_be_the_closing_tag():
    model = model_of("apertus")
    stop = models.encode(model, "<|tools_suffix|>")
    for strict in (False, True):
        reply = parse(
            model, SAMPLES["apertus"].output, tools=TOOLS, strict=strict, stop_token_ids=stop
        )
        assert (reply.content, whole_calls(reply), reply.malformed) == ("Booking.", CALLS, [])


@pytest.mark.parametrize("body", ['{"a": 1}', "{'a': 1}", '{"a": 1}}', '{"a": 1', ""])
def test_harmonys_arguments_stay_as_written(body):
    output = f"<|channel|>commentary to=functions.f<|message|>{body}<|call|>"
    reply = parse("harmony", output, tools=[tool("f", a="integer")], strict=True)
    assert (calls(reply), bool(reply.malformed)) == ([("f", body)], body != '{"a": 1}')


def test_a_garbled_header_makes_no_call():
    output = '<|channel|>commentary hm to=functions.f<|message|>{"a": 1}<|call|>'
    reply = parse("harmony", output, tools=[tool("f", a="integer")], strict=True)
    assert (reply.tool_calls, reply.malformed) == ([], ["header"])
    assert "functions.f" in reply.content
    assert reply.content.endswith('{"a": 1}')


def read(model, pieces, *, cut_off):
    out = Output(model.vocabulary, repairs=False)
    tools = [Tool(one["function"]) for one in TOOLS]
    parser = model.reasoning.value(out, Start(tools=tools, tool_parser=model.parsers.call_parser))
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut_off=cut_off)
    answer = fold(out.take())
    return answer.reasoning, answer.content, calls(answer), out.malformed


@every_format
def test_a_damaged_output_loses_no_text_however_it_arrives(name):
    model, chance = model_of(name), random.Random(5)
    for _ in range(20):
        parts = damaged(model.vocabulary.to_symbols(SAMPLES[name].output), chance)
        cut_off = chance.random() < 0.3
        whole = read(model, ["".join(parts)], cut_off=cut_off)
        assert read(model, "".join(parts), cut_off=cut_off) == whole, ascii(parts)
        assert cut_off or all(json.loads(arguments) is not None for _, arguments in whole[2])
        place = chance.randrange(len(parts) + 1)
        if "tool_call_id" in parts[max(0, place - 6) : place]:
            continue  # An id is markup, however long it is.
        parts.insert(place, " zq" * 100)
        assert str(read(model, ["".join(parts)], cut_off=cut_off)).count("zq") >= 99, ascii(parts)


def test_the_stream_equals_the_buffered_reply(gateway):
    broken = "<tool_call>\n{'name': 'get_weather', 'arguments': {'city': 'Bern'}}\n</tool_call>"
    ids = models.encode("qwen", f"{broken}\n{hermes('get_weather', city='Paris')}")
    client = gateway("qwen", strict=True)
    client.engine.play(ids)
    whole = summary(client.chat(tools=[WEATHER], logprobs=True))
    client.engine.play(ids)
    assert joined(client.chunks(tools=[WEATHER], logprobs=True)) == whole
    (choice,) = whole["choices"]
    assert (choice["content"], choice["calls"]) == (broken, [("get_weather", '{"city": "Paris"}')])
    assert choice["malformed"]
