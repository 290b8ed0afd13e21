"""Seed-OSS's thought and calls. The tags are Qwen's, with no line breaks around a value."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(thought="<seed:think>{reasoning}</seed:think>\n", hint="")
)

CALLS = call_parser(
    CallFormat(
        shape="tagged",
        lead="\n\n",
        call="<seed:tool_call>\n<function={name}>\n{arguments}\n</function>\n</seed:tool_call>",
        separator="\n",
        argument="<parameter={key}>{value}</parameter>",
        argument_separator="\n",
        values="python",
    )
)
