"""Inkling's turn: a run of messages, each with a token for its kind. A call is named twice."""

from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser

REASONING = reasoning_parser(
    ReasoningFormat(
        thought="<|content_thinking|>{reasoning}",
        answer="<|content_text|>{content}",
        call="{name}<|content_invoke_tool_json|>{calls}",
        separator="<|end_message|><|message_model|>",
        ending="<|end_message|>",
    )
)

CALLS = call_parser(
    CallFormat(shape="json-object", call='{"name":"{name}","args":{arguments}}', sorts_keys=True)
)
