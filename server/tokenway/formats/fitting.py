"""Fits a declaration to one model, since models of one format differ in small ways."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import TypeVar

from tokenway.formats.pieces import THOUGHT_TAG
from tokenway.formats.read_back import Calls, Reasoning
from tokenway.formats.turns import Turns
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_formats, call_parser
from tokenway.parsers.declared_reasoning import reasoning_format, reasoning_parser
from tokenway.tokens.patterns import any_of

Form = TypeVar("Form", CallFormat, ReasoningFormat)
_PATTERNS = {
    CallFormat: ("block", "call", "separator", "argument", "argument_separator"),
    ReasoningFormat: ("thought", "answer", "call", "separator", "ending"),
}


def respaced(declared: Form, inferred: Form | None) -> Form:
    """With the template's white space, which a model was trained on, if only that differs."""
    if inferred is None:
        return declared
    patterns = {field: getattr(inferred, field) for field in _PATTERNS[type(declared)]}
    for field, pattern in patterns.items():
        if "".join(pattern.split()) != "".join(getattr(declared, field).split()):
            return declared
    if isinstance(inferred, CallFormat) and inferred.lead:
        patterns["lead"] = inferred.lead
    return declared.but(**patterns)


def reasoning_by_opening(parser: Reasoning, turns: Turns) -> dict[str, Reasoning]:
    """For efforts whose prompts open the thought with a tag of their own, by that tag."""
    form = reasoning_format(parser)
    usual = form.thought.partition("{reasoning}")[0].strip() if form else ""
    if not (form and THOUGHT_TAG.fullmatch(usual)):
        return {}
    prompts = (turns.prompt(thinking=True, effort=e) for e in turns.template.thinking.efforts)
    openings = {turns.pieces.from_last_tag(prompt).strip() for prompt in prompts}
    if usual not in openings:
        return {}
    return {
        tag: reasoning_parser(form.but(thought=form.thought.replace(usual[1:-1], tag[1:-1])))
        for tag in openings
        if THOUGHT_TAG.fullmatch(tag) and tag not in form.thought
    }


def _up_to_stop(form: Form, stops: Collection[str]) -> Form:
    """A last tag that is a stop token never reaches a parser, and no grammar may demand it."""
    ending = re.compile(rf"{any_of(stops)}\s*\Z")
    for field in ("block", "call") if isinstance(form, CallFormat) else ("answer", "ending"):
        with suppress(ValueError):
            form = form.but(**{field: ending.sub("", getattr(form, field))})
    return form


def reasoning_up_to_stop(parser: Reasoning, stops: Collection[str]) -> Reasoning:
    form = reasoning_format(parser)
    return reasoning_parser(cut) if form and (cut := _up_to_stop(form, stops)) != form else parser


def calls_up_to_stop(parser: Calls | None, stops: Collection[str]) -> Calls | None:
    forms = call_formats(parser)
    cut = tuple(_up_to_stop(form, stops) for form in forms)
    return parser if cut == forms else call_parser(*cut)
