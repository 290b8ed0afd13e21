"""What Kimi writes. K2 names a tool only in the call's id; K3 frames plain tag names in tokens."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

K2_CALLS = call_parser(
    CallFormat(
        shape="name-then-json",
        block="<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
        call="<|tool_call_begin|>functions.{name}:{index}"
        "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        hint="<|im_system|>tool_declare<|im_middle|>",
    )
)

K3_REASONING = reasoning_parser(
    ReasoningFormat(
        thought="<|open|>think<|sep|>{reasoning}<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>{content}<|close|>response<|sep|>",
        ending="<|close|>message<|sep|>",
        keeps_newlines=True,
    )
)

K3_CALLS = call_parser(
    CallFormat(
        shape="tagged",
        block="<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>",
        call='<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',
        argument='<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        types={"string": "string"},
        escapes={"&": "&amp;", '"': "&quot;"},
    )
)
