"""The turns of Cohere's Command models. Command 4 renamed the tags around the answer."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

_TURN = ReasoningFormat(
    thought="<|START_THINKING|>{reasoning}<|END_THINKING|>",
    answer="<|START_TEXT|>{content}<|END_TEXT|>",
    hint="",
)
REASONING = reasoning_parser(_TURN)
COMMAND3_REASONING = reasoning_parser(
    _TURN.but(answer="<|START_RESPONSE|>{content}<|END_RESPONSE|>")
)

CALLS = call_parser(
    CallFormat(
        shape="json-array",
        block="<|START_ACTION|>[\n    {calls}\n]<|END_ACTION|>",
        call='{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}',
        separator=",\n    ",
    )
)
