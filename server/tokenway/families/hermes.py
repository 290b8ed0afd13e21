"""The calls of Hermes, which Qwen2.5, Qwen3, Granite 4 and SmolLM3 write too."""

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser

CALLS = call_parser(
    CallFormat(
        shape="json-object",
        lead="\n",
        call='<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
        separator="\n",
        hint='<tool_call>\n{"name"',
    )
)
