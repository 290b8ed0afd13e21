"""What MiniMax's models write. M3 puts one token before every tag, and nests its values."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

M2_CALLS = call_parser(
    CallFormat(
        shape="tagged",
        lead="\n",
        block="<minimax:tool_call>\n{calls}\n</minimax:tool_call>",
        call='<invoke name="{name}">\n{arguments}\n</invoke>',
        separator="\n",
        argument='<parameter name="{key}">{value}</parameter>',
        argument_separator="\n",
    )
)

M3_REASONING = reasoning_parser(
    ReasoningFormat(thought="<mm:think>{reasoning}</mm:think>", hint="")
)

M3_CALLS = call_parser(
    CallFormat(
        shape="nested-tags",
        block="]<]minimax[>[<tool_call>\n{calls}\n]<]minimax[>[</tool_call>",
        call=']<]minimax[>[<invoke name="{name}">{arguments}]<]minimax[>[</invoke>',
        separator="\n",
        argument="]<]minimax[>[<{key}>{value}]<]minimax[>[</{key}>",
    )
)
