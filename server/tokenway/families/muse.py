"""Muse Glimmer's and Spark's turn: a run of messages, each to itself, the user or a tool."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(
        thought=" to=self<|message|>{reasoning}",
        answer=" to=user<|message|>{content}",
        commentary=" to=commentary<|message|>{content}",
        call=" to={name}<|message|>{calls}",
        separator="<|eom|><|start|>assistant",
    )
)

CALLS = call_parser(
    CallFormat(
        shape="tagged",
        block="<atem:function_calls>\n{calls}\n</atem:function_calls>",
        call='<atem:invoke name="{name}">\n{arguments}\n</atem:invoke>',
        separator="\n",
        argument='<atem:parameter name="{key}">{value}</atem:parameter>',
        argument_separator="\n",
    )
)
