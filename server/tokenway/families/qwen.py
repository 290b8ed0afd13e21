"""Qwen's thought, and the calls of Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and Step 3.5."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(thought="<think>\n{reasoning}\n</think>\n\n", hint="<|im_start|>")
)

_CALL = CallFormat(
    shape="tagged",
    lead="\n\n",
    call="<tool_call>\n<function={name}>\n{arguments}\n</function>\n</tool_call>",
    separator="\n",
    argument="<parameter={key}>\n{value}\n</parameter>",
    argument_separator="\n",
    hint="<tool_call>\n<function=",
)
# Qwen3-Coder often leaves out the first tag.
_UNOPENED = _CALL.but(call=_CALL.call.removeprefix("<tool_call>\n"), use="report")
CALLS = call_parser(_CALL, _UNOPENED)
