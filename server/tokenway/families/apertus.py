"""Apertus's thought and calls. A call's name is its key, and the closing tag is a stop token."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(thought="<|inner_prefix|>{reasoning}<|inner_suffix|>", hint="")
)

CALLS = call_parser(
    CallFormat(
        shape="json-array",
        block="<|tools_prefix|>[{calls}]<|tools_suffix|>",
        call='{"{name}": {arguments}}',
        separator=", ",
    )
)
