from datetime import date

import pytest

import tokenway
from tests.support import models
from tests.support.requests import assistant, call, result, tool, user
from tokenway.core.conversation import Tool
from tokenway.families.harmony import namespace


def prompt(*messages, strict=False, **fields):
    return (
        models.chat_format("harmony", strict).render({"messages": list(messages), **fields}).prompt
    )


def test_the_date_is_today_unless_pinned_or_left_out():
    assert f"Current date: {date.today():%Y}" in prompt(user("Hi"))
    assert "Current date: 2025-06-28\n" in prompt(
        user("Hi"), chat_template_kwargs={"current_date": "2025-06-28"}
    )
    assert "Current date" not in prompt(user("Hi"), chat_template_kwargs={"current_date": None})


def test_a_request_can_name_the_model_as_with_the_makers_template():
    text = prompt(user("Hi"), chat_template_kwargs={"model_identity": "You are Ada."})
    assert text.startswith("<|start|>system<|message|>You are Ada.\nKnowledge cutoff")


def test_analysis_stays_until_a_final_answer_follows():
    loop = [user("Go"), assistant(None, call("f", {}), reasoning="zqz"), result("ok")]
    assert "<|channel|>analysis<|message|>zqz<|end|>" in prompt(*loop)
    assert "zqz" not in prompt(*loop, assistant("Done", reasoning="zqz"), user("More"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "none"}, "cannot be switched off"),
        ({"chat_template_kwargs": {"current_date": "soon"}}, "must be a date"),
        ({"chat_template_kwargs": {"builtin_tools": ["python"]}}, "no built-in tools"),
        ({"chat_template_kwargs": {"model_identity": 1}}, "must be a string"),
    ],
)
def test_what_harmony_cannot_express_is_refused(fields, cause):
    with pytest.raises(tokenway.InvalidRequest, match=cause):
        prompt(user("Hi"), strict=True, **fields)


def test_a_strict_model_refuses_a_result_for_no_call():
    with pytest.raises(tokenway.InvalidRequest, match=r"messages\[1\].*matches no call"):
        prompt(user("Hi"), result("ok"), strict=True)


def test_nested_unions_are_declared_as_the_reference_library_does():
    variants = [
        {"type": "string", "description": "d", "default": "x"},
        {"type": "object", "properties": {"k": {"type": "string"}}},
    ]
    definition = tool(
        "f",
        "a\n\nb\n",
        w={"type": "array", "items": {"oneOf": variants}},
        y={"type": ["integer", "array"], "examples": [1, "a"]},
    )
    assert namespace([Tool(definition["function"])]) == (
        "namespace functions {\n\n// a\n// \n// b\ntype f = (_: {\n"
        'w: \n     | string // d default: "x"\n     | {\n       k?: string,\n       }[],\n'
        '// Examples:\n// - "a"\ny: number | array,\n'
        "}) => any;\n\n} // namespace functions"
    )
