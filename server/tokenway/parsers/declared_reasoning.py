"""Makes the reasoning parser for a declaration."""

from tokenway.parsers.declarations import ReasoningFormat
from tokenway.parsers.declared_messages import DeclaredMessages
from tokenway.parsers.declared_tags import DeclaredTags
from tokenway.parsers.reasoning import ReasoningParser


def reasoning_parser(declared: ReasoningFormat) -> type[ReasoningParser]:
    class Messages(DeclaredMessages):
        form = declared

    class Tags(DeclaredTags):
        form = declared
        opening, _, end = map(str.strip, declared.thought.partition("{reasoning}"))
        reasons = bool(declared.thought)
        trims_newlines = not declared.keeps_newlines

    return Messages if declared.separator else Tags


def reasoning_format(parser: type[ReasoningParser]) -> ReasoningFormat | None:
    """None for a parser that is written as code."""
    return parser.form if issubclass(parser, DeclaredTags | DeclaredMessages) else None
