"""The calls of GLM and Ling. GLM-4.5 and Ling put line breaks between some of the tags."""

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser

CALLS = call_parser(
    CallFormat(
        shape="tagged",
        lead="\n",
        call="<tool_call>{name}{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    )
)
