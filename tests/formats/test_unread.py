"""A template that writes what no parser reads back is never served in silence."""

import pytest

from tests.support import models
from tests.support.gateway import in_thread
from tests.support.new_formats import FORMATS, new_model
from tests.support.requests import WEATHER, user
from tokenway import InvalidRequest, SetupError
from tokenway.formats import report
from tokenway.offline import ChatFormat

ASKED = {"messages": [user("Go")]}
WITH_TOOLS = {**ASKED, "tools": [WEATHER]}
UNREADABLE = {
    "values that are escaped": FORMATS["tags"]
    | {"argument": "'<set id=' ~ key ~ '>' ~ value | string | e | string ~ '</set>'"},
    "lines of keys and values": {
        "call_markup": "Action: NAME\nARGUMENTS",
        "argument": "key ~ ': ' ~ value ~ '\n'",
    },
    "no name": {"call_markup": "<|call|>ID<|with|>ARGUMENTS"},
}


@pytest.mark.parametrize("markup", UNREADABLE.values(), ids=UNREADABLE)
def test_calls_that_cannot_be_read_are_reported_and_refused(markup):
    model = new_model(markup)
    assert "writes calls that cannot be read back" in " ".join(report.warnings(model))
    chat = ChatFormat(model)
    assert (chat.render(ASKED).adjusted, chat.render(WITH_TOOLS).adjusted) == ([], ["tools"])
    for choice in ("auto", "required"):
        with pytest.raises(InvalidRequest, match="--format-file"):
            chat.parse(WITH_TOOLS | {"tool_choice": choice}, [])
    assert chat.parse(WITH_TOOLS | {"tool_choice": "none"}, []).adjusted == []
    raw = ChatFormat(new_model(markup, tool_call_parser="none"))
    assert raw.parse(WITH_TOOLS, models.encode(model, "Action: f")).content == "Action: f"
    with pytest.raises(InvalidRequest, match="strict"):
        ChatFormat(model, strict=True).render(WITH_TOOLS)


@pytest.mark.parametrize(
    "markup", [{"thought_markup": "TEXT "}, {"prompt_end": "<|reasoning_mode|>"}]
)
def test_reasoning_that_cannot_be_read_is_named_in_every_reply(markup):
    model = new_model(markup)
    assert "reasoning that cannot be read back" in " ".join(report.warnings(model))
    chat = ChatFormat(model)
    reply = chat.parse(ASKED, models.encode(model, "Hm. Yes.</s>"))
    assert (reply.content, reply.adjusted) == ("Hm. Yes.", ["reasoning"])
    assert chat.render(ASKED).adjusted == ["reasoning"]
    with pytest.raises(InvalidRequest, match="cannot be told from its answer"):
        ChatFormat(model, strict=True).parse(ASKED, [])
    with in_thread(model) as client:
        assert client.try_chat().headers["x-tokenway-adjusted"] == "reasoning"


def test_a_named_parser_that_does_not_fit_is_reported_unless_it_is_none():
    markup = FORMATS["tags"]
    model = new_model(markup, reasoning_parser="qwen3", tool_call_parser="hermes")
    assert ChatFormat(model).parse(WITH_TOOLS, []).adjusted == ["reasoning", "tools"]
    assert "hermes does not read back" in " ".join(report.warnings(model))
    raw = new_model(markup, reasoning_parser="none", tool_call_parser="none")
    assert ChatFormat(raw, strict=True).render(WITH_TOOLS).adjusted == []


def test_calls_without_a_marker_get_a_warning():
    model = new_model({"call_markup": '{"tool": "NAME", "with": ARGUMENTS}', "separator": "\n"})
    assert model.calls.name == "inferred"
    assert "one that follows text arrives as text" in " ".join(report.warnings(model))


@pytest.mark.parametrize("flag", ["reasoning_parser", "tool_call_parser"])
def test_a_name_that_only_vllm_has_stops_the_start_with_advice(flag):
    with pytest.raises(SetupError, match=r"'ernie45'.*out: the format is then inferred.*-file"):
        new_model(FORMATS["tags"], **{flag: "ernie45"})
