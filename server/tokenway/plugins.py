"""What another package needs to add a template, a parser or an engine. See docs/extending.md."""

from tokenway.core.conversation import Conversation, Image, Message, Tool, ToolCall
from tokenway.engines.base import Engine, EngineRequest, Step
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.think import ThinkParser
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template

__all__ = [
    "Conversation",
    "Engine",
    "EngineRequest",
    "Image",
    "JsonToolParser",
    "Message",
    "Step",
    "Template",
    "ThinkParser",
    "Tool",
    "ToolCall",
    "ToolParser",
]
