"""Mistral's thought and calls: a JSON list up to Nemo, and one marker for each call since."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(thought="[THINK]{reasoning}[/THINK]", keeps_newlines=True, hint="")
)

_NAMED = CallFormat(shape="name-then-json", call="[TOOL_CALLS]{name}[ARGS]{arguments}")
_LIST = CallFormat(
    shape="json-array",
    block="[TOOL_CALLS][{calls}]",
    call='{"name": "{name}", "arguments": {arguments}}',
    separator=", ",
)
CALLS = call_parser(
    _NAMED,
    _NAMED.but(call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}", use="accept"),
    _LIST,
    _LIST.but(block="[TOOL_CALLS] [{calls}]"),
)
