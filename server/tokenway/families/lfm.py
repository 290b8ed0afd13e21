"""The calls of Liquid's LFM2: a Python list."""

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser

CALLS = call_parser(
    CallFormat(
        shape="literal",
        block="<|tool_call_start|>[{calls}]<|tool_call_end|>",
        call="{name}({arguments})",
        separator=", ",
        argument="{key}={value}",
        argument_separator=", ",
        hint="List of tools: ",
    )
)
