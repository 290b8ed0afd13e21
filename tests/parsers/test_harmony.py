import pytest

from tests.support.parsing import calls, parse
from tests.support.requests import tool

TOOLS = {"tools": [tool("ls")]}
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.ls <|constrain|>json",
        "<|channel|>commentary to=functions.ls<|constrain|>json",
        "<|channel|>commentary to=functions.ls json",
        "<|channel|>analysis to=functions.ls",
        " to=functions.ls<|channel|>commentary json",
        " to=functions.ls<|channel|>commentary to=functions.ls",
        "<|channel|>commentary to=functions.ls<|channel|>commentary",
        "<|channel|>commentary hm to=functions.ls",
        "<|channel|>commentary to=functions.functions.ls",
    ],
)
def test_a_recipient_makes_a_call_however_the_header_is_written(header):
    reply = parse("harmony", f"{header}<|message|><|call|>", **TOOLS)
    assert (reply.content, calls(reply), reply.finish_reason) == (
        None,
        [("ls", "{}")],
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("output", "reasoning", "content", "flagged"),
    [
        ("<|channel|>commentary<|message|>On it.", None, "On it.", False),
        (
            f"<|channel|>commentary<|message|>a{NEXT}<|channel|>final<|message|>b",
            None,
            "a\nb",
            False,
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}", None, "{}", False),
        ("<|channel|>analysis<|message|>a<|channel|>final<|message|>b", "a", "b", False),
        ("<|channel|>poetry<|message|>Hi", None, "Hi", True),
        ("<|channel|>final answer<|message|>Hi", "answer", "Hi", True),
        ("<|channel|>analysis<|message|>a<|end|>Hello there", "a", "Hello there", True),
        ("Hello, no header " * 30, None, "Hello, no header " * 30, True),
        ("<|channel|>analysis<|message|>so maybe", "so maybe", None, True),
    ],
)
def test_text_is_kept_whatever_the_framing(output, reasoning, content, flagged):
    reply = parse("harmony", output, **TOOLS)
    assert (reply.reasoning, reply.content, bool(reply.malformed)) == (reasoning, content, flagged)


def test_a_header_that_is_cut_off_leaves_no_text():
    reply = parse("harmony", f"<|channel|>analysis<|message|>a{NEXT}<|channel|>comm", cut_off=True)
    assert (reply.reasoning, reply.content, reply.malformed) == ("a", None, [])
