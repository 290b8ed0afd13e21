"""DeepSeek's thought and calls: JSON up to V3.1, and DSML since V3.2."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import DeclaredCalls, call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

R1_REASONING = reasoning_parser(
    ReasoningFormat(thought="<think>\n{reasoning}\n</think>\n\n", hint="")
)
V3_REASONING = reasoning_parser(
    ReasoningFormat(thought="<think>{reasoning}</think>", keeps_newlines=True)
)

_V31 = CallFormat(
    shape="name-then-json",
    block="<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>",
    call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
)
V31_CALLS = call_parser(_V31)

_V3 = _V31.but(
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
    "```json\n{arguments}\n```<｜tool▁call▁end｜>",
    separator="\n",
)
V3_CALLS = call_parser(_V3, _V3.but(call=_V3.call.replace("```json", "```"), use="accept"))


def _dsml(block: str, space: str = "") -> type[DeclaredCalls]:
    """An invoke without its block is still a call."""
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    form = CallFormat(
        shape="tagged",
        lead="\n\n",
        block=f"{start}{block}>\n{{calls}}\n{end}{block}>",
        call=f'{start}invoke name="{{name}}">\n{{arguments}}\n{end}invoke>',
        separator="\n",
        argument=f'{start}parameter name="{{key}}" string="{{type}}">{{value}}{end}parameter>',
        argument_separator="\n",
        types={"string": "true", "other": "false"},
    )
    return call_parser(form, form.but(block=f"{{calls}}\n{end}{block}>", use="report"))


V32_CALLS = _dsml("function_calls")
V4_CALLS = _dsml("tool_calls")
V41_CALLS = _dsml("calls", space=" ")
