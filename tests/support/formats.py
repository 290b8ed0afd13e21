"""One literal output in each declared format. All hold `THOUGHT`, `CONTENT` and `CALLS`."""

from functools import cache
from typing import NamedTuple

from tests.support.byte_models import byte_model
from tests.support.requests import tool

THOUGHT, CONTENT = "Two seats.", "Booking."
CALLS = [("book", {"to": "Bern", "seats": 2, "via": ["Thun"]}), ("now", {})]
TOOLS = [
    tool("book", to="string", seats="integer", via={"type": "array", "items": {"type": "string"}}),
    tool("now"),
]
TEMPLATE = "{% for message in messages %}{{ message.content }};{% endfor %}"


class Sample(NamedTuple):
    reasoning_parser: str
    controls: str
    output: str
    content: str | None = CONTENT


_JSON = '{"to": "Bern", "seats": 2, "via": ["Thun"]}'
_THINK = "<think>\nTwo seats.\n</think>\n\nBooking."
_DEEPSEEK = " ".join(
    f"<｜tool▁{name}｜>" for name in "calls▁begin calls▁end call▁begin call▁end sep".split()
)
_DSML = """<think>Two seats.</think>Booking.

<｜DSML｜function_calls>
<｜DSML｜invoke name="book">
<｜DSML｜parameter name="to" string="true">Bern</｜DSML｜parameter>
<｜DSML｜parameter name="seats" string="false">2</｜DSML｜parameter>
<｜DSML｜parameter name="via" string="false">["Thun"]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="now">

</｜DSML｜invoke>
</｜DSML｜function_calls>"""
_COHERE = f"""<|START_THINKING|>Two seats.<|END_THINKING|><|START_TEXT|>Booking.<|END_TEXT|>\
<|START_ACTION|>[
    {{"tool_call_id": "0", "tool_name": "book", "parameters": {_JSON}}},
    {{"tool_call_id": "1", "tool_name": "now", "parameters": {{}}}}
]<|END_ACTION|>"""
_COHERE_TOKENS = " ".join(
    f"<|{side}_{part}|>"
    for side in ("START", "END")
    for part in ("THINKING", "TEXT", "RESPONSE", "ACTION")
)

SAMPLES = {
    "hermes": Sample(
        "qwen3",
        "<think> </think> <tool_call> </tool_call>",
        f'{_THINK}\n<tool_call>\n{{"name": "book", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_coder": Sample(
        "qwen3",
        "<think> </think> <tool_call> </tool_call>",
        f"{_THINK}\n\n<tool_call>\n<function=book>\n<parameter=to>\nBern\n</parameter>\n"
        '<parameter=seats>\n2\n</parameter>\n<parameter=via>\n["Thun"]\n</parameter>\n'
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "deepseek_v3": Sample(
        "deepseek_r1",
        f"<think> </think> {_DEEPSEEK}",
        f"{_THINK}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>book\n"
        f"```json\n{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": Sample(
        "deepseek_v3",
        f"<think> </think> {_DEEPSEEK}",
        "<think>Two seats.</think>Booking.<｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>book<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": Sample("deepseek_v32", "<think> </think> ｜DSML｜", _DSML),
    "deepseek_v4": Sample(
        "deepseek_v4", "<think> </think> ｜DSML｜", _DSML.replace("function_calls", "tool_calls")
    ),
    "deepseek_v41": Sample(
        "deepseek_v41",
        "<think> </think> ｜DSML｜",
        _DSML.replace("function_calls", "calls").replace("｜DSML｜", "｜DSML｜ "),
    ),
    "mistral": Sample(
        "mistral",
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        f"[THINK]Two seats.[/THINK]Booking.[TOOL_CALLS]book[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "llama3_json": Sample(
        "none",
        "<|python_tag|>",
        f'{{"name": "book", "parameters": {_JSON}}}; {{"name": "now", "parameters": {{}}}}',
        content=None,
    ),
    "llama4_pythonic": Sample(
        "none", "<|python_start|>", "[book(to=\"Bern\", seats=2, via=['Thun']), now()]", None
    ),
    "lfm2": Sample(
        "qwen3",
        "<think> </think> <|tool_call_start|> <|tool_call_end|>",
        f"{_THINK}<|tool_call_start|>[book(to='Bern', seats=2, via=['Thun']), now()]"
        "<|tool_call_end|>",
    ),
    "apertus": Sample(
        "apertus",
        "<|inner_prefix|> <|inner_suffix|> <|tools_prefix|> <|tools_suffix|>",
        "<|inner_prefix|>Two seats.<|inner_suffix|>Booking."
        f'<|tools_prefix|>[{{"book": {_JSON}}}, {{"now": {{}}}}]<|tools_suffix|>',
    ),
    "cohere_command4": Sample("cohere_command4", _COHERE_TOKENS, _COHERE),
    "cohere_command3": Sample(
        "cohere_command3", _COHERE_TOKENS, _COHERE.replace("_TEXT", "_RESPONSE")
    ),
    "gemma4": Sample(
        "gemma4",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        "<|channel>thought\nTwo seats.\n<channel|>Booking."
        '<|tool_call>call:book{seats:2,to:<|"|>Bern<|"|>,via:[<|"|>Thun<|"|>]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "glm47": Sample(
        "glm47",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<think>Two seats.</think>Booking.<tool_call>book"
        "<arg_key>to</arg_key><arg_value>Bern</arg_value>"
        "<arg_key>seats</arg_key><arg_value>2</arg_value>"
        '<arg_key>via</arg_key><arg_value>["Thun"]</arg_value></tool_call>'
        "<tool_call>now</tool_call>",
    ),
    "inkling": Sample(
        "inkling",
        "<|message_model|> <|end_message|> <|content_thinking|> <|content_text|> "
        "<|content_invoke_tool_json|>",
        "<|content_thinking|>Two seats.<|end_message|>"
        "<|message_model|><|content_text|>Booking.<|end_message|>"
        "<|message_model|>book<|content_invoke_tool_json|>"
        '{"name":"book","args":{"seats":2,"to":"Bern","via":["Thun"]}}<|end_message|>'
        '<|message_model|>now<|content_invoke_tool_json|>{"name":"now","args":{}}<|end_message|>',
    ),
    "kimi_k2": Sample(
        "kimi_k2",
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "<think>Two seats.</think>Booking.<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "kimi_k3": Sample(
        "kimi_k3",
        "<|open|> <|close|> <|sep|>",
        "<|open|>think<|sep|>Two seats.<|close|>think<|sep|>"
        "<|open|>response<|sep|>Booking.<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="book" index="1"<|sep|>'
        '<|open|>argument key="to" type="string"<|sep|>Bern<|close|>argument<|sep|>'
        '<|open|>argument key="seats" type="number"<|sep|>2<|close|>argument<|sep|>'
        '<|open|>argument key="via" type="array"<|sep|>["Thun"]<|close|>argument<|sep|>'
        '<|close|>call<|sep|><|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|>'
        "<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "minicpm5": Sample(
        "qwen3",
        "<think> </think> <function </function> <param </param>",
        f'{_THINK}\n<function name="book"><param name="to"><![CDATA[Bern]]></param>'
        """<param name="seats">2</param><param name="via">['Thun']</param></function>\n"""
        '<function name="now"></function>',
    ),
    "minimax_m2": Sample(
        "minimax_m2",
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
        f'{_THINK}\n<minimax:tool_call>\n<invoke name="book">\n'
        '<parameter name="to">Bern</parameter>\n<parameter name="seats">2</parameter>\n'
        '<parameter name="via">["Thun"]</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "minimax_m3": Sample(
        "minimax_m3",
        "<mm:think> </mm:think> <tool_call> </tool_call> ]<]minimax[>[",
        '<mm:think>Two seats.</mm:think>Booking.§<tool_call>\n§<invoke name="book">'
        "§<to>Bern§</to>§<seats>2§</seats>§<via>§<item>Thun§</item>§</via>§</invoke>\n"
        '§<invoke name="now">§</invoke>\n§</tool_call>'.replace("§", "]<]minimax[>["),
    ),
    "muse_glimmer": Sample(
        "muse_glimmer",
        "<|start|> <|message|> <|eom|>",
        " to=self<|message|>Two seats.<|eom|><|start|>assistant to=user<|message|>Booking.<|eom|>"
        '<|start|>assistant to=book<|message|><atem:function_calls>\n<atem:invoke name="book">\n'
        '<atem:parameter name="to">Bern</atem:parameter>\n'
        '<atem:parameter name="seats">2</atem:parameter>\n'
        '<atem:parameter name="via">["Thun"]</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=now<|message|>"
        '<atem:function_calls>\n<atem:invoke name="now">\n</atem:invoke>\n</atem:function_calls>',
    ),
    "seed_oss": Sample(
        "seed_oss",
        "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>",
        "<seed:think>Two seats.</seed:think>\nBooking.\n\n<seed:tool_call>\n<function=book>\n"
        "<parameter=to>Bern</parameter>\n<parameter=seats>2</parameter>\n"
        "<parameter=via>['Thun']</parameter>\n</function>\n</seed:tool_call>\n"
        "<seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
    ),
}
"""By the name of the tool-call parser."""


@cache
def model_of(name):
    sample = SAMPLES[name]
    controls = dict.fromkeys(sample.controls.split(), False)
    return byte_model(
        controls, TEMPLATE, reasoning_parser=sample.reasoning_parser, tool_call_parser=name
    )
