"""Gemma 4's thought and calls. Keys are bare and sorted, and strings are not escaped."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(thought="<|channel>thought\n{reasoning}\n<channel|>", hint="")
)

CALLS = call_parser(
    CallFormat(
        shape="literal",
        call="<|tool_call>call:{name}{{arguments}}<tool_call|>",
        argument="{key}:{value}",
        argument_separator=",",
        string='<|"|>{value}<|"|>',
        sorts_keys=True,
    )
)
