"""What another package needs to add a template, a parser or an engine. See docs/extending.md."""

from tokenway.core.conversation import Conversation, Image, Message, Tool, ToolCall
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    Pattern,
    Until,
    one_of,
    series,
)
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.parsers.constraint import Constraint, Signature
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.reasoning import ThinkParser
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template

__all__ = [
    "CallFormat",
    "Constraint",
    "Conversation",
    "Engine",
    "EngineRequest",
    "Grammar",
    "Image",
    "JsonToolParser",
    "JsonValue",
    "Literal",
    "Many",
    "Maybe",
    "Message",
    "Pattern",
    "ReasoningFormat",
    "Signature",
    "Step",
    "Template",
    "ThinkParser",
    "Tool",
    "ToolCall",
    "ToolParser",
    "Until",
    "call_parser",
    "one_of",
    "reasoning_parser",
    "series",
]
