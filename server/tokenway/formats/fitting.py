"""Gives a declaration the white space of a model's own template.

Models of one format differ in their line breaks, and what we write or demand for a model should be
what it was trained on.
"""

from typing import TypeVar

from tokenway.parsers.declarations import CallFormat, ReasoningFormat

Form = TypeVar("Form", CallFormat, ReasoningFormat)
_PATTERNS = {
    CallFormat: ("block", "call", "separator", "argument", "argument_separator"),
    ReasoningFormat: ("thought", "answer", "call", "separator", "ending"),
}


def respaced(declared: Form, inferred: Form | None) -> Form:
    """Unchanged unless the two differ in nothing but white space."""
    if inferred is None:
        return declared
    patterns = {field: getattr(inferred, field) for field in _PATTERNS[type(declared)]}
    for field, pattern in patterns.items():
        if "".join(pattern.split()) != "".join(getattr(declared, field).split()):
            return declared
    if isinstance(inferred, CallFormat) and inferred.lead:
        patterns["lead"] = inferred.lead
    return declared.but(**patterns)
