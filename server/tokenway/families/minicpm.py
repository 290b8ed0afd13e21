"""MiniCPM5's calls. A string with markup or a line break in it comes as CDATA."""

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser

CALLS = call_parser(
    CallFormat(
        shape="tagged",
        lead="\n",
        call='<function name="{name}">{arguments}</function>',
        separator="\n",
        argument='<param name="{key}">{value}</param>',
        values="python",
        string="<![CDATA[{value}]]>",
    )
)
