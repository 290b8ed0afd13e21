"""Templates and parsers by name, in the order in which they are tried. The names are vLLM's."""

from tokenway.core.registry import Registry
from tokenway.families.parsers import BUILT_IN_REASONING_PARSERS, BUILT_IN_TOOL_PARSERS
from tokenway.families.templates import BUILT_IN_TEMPLATES
from tokenway.parsers.reasoning import ReasoningParser
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template

TEMPLATES: Registry[type[Template]] = Registry(
    "template",
    "tokenway.templates",
    BUILT_IN_TEMPLATES,
)

REASONING_PARSERS: Registry[type[ReasoningParser]] = Registry(
    "reasoning parser",
    "tokenway.reasoning_parsers",
    BUILT_IN_REASONING_PARSERS | {"none": "tokenway.parsers.reasoning:NoReasoning"},
)

TOOL_PARSERS: Registry[type[ToolParser]] = Registry(
    "tool-call parser", "tokenway.tool_parsers", BUILT_IN_TOOL_PARSERS
)
