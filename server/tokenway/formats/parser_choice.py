"""Chooses a model's parsers: by name, from a file, or by which one reads its template's turns.

A declaration is then fitted to the model, since models of one format differ in small ways.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from tokenway.config.settings import FormatSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.core.registry import Registry
from tokenway.families import registries
from tokenway.families.registries import REASONING_PARSERS
from tokenway.formats import inference, response_template
from tokenway.formats.detect import Decision, Probes
from tokenway.formats.format_file import Declared, read_format_file
from tokenway.formats.repairs import PLAIN_CALLS
from tokenway.formats.response_template import THOUGHT_FIELDS
from tokenway.formats.turns import (
    THOUGHT_TAG,
    Calls,
    Reasoning,
    Turns,
    finds_calls,
    reads_calls,
    reads_reasoning,
    reads_thought,
)
from tokenway.grammars.lookup import as_object
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_formats, call_parser
from tokenway.parsers.declared_reasoning import reasoning_format, reasoning_parser
from tokenway.parsers.reasoning import NoReasoning
from tokenway.templates.base import Template
from tokenway.tokens.patterns import any_of

_FROM_FILE = "--format-file declares it"
_PLAIN_PARSER = call_parser(PLAIN_CALLS)

T = TypeVar("T")
INFERRED, RESPONSE_TEMPLATE = "inferred", "hf"
"""The second is vLLM's name for a parser that follows the `response_template`."""
_FROM_CONFIG = "the tokenizer's config has a response_template"

Form = TypeVar("Form", CallFormat, ReasoningFormat)
_PATTERNS = {
    CallFormat: ("block", "call", "separator", "argument", "argument_separator"),
    ReasoningFormat: ("thought", "answer", "call", "separator", "ending"),
}


class Parsers:
    """A model's two parsers, and what they fail to read of the turns that its template writes."""

    def __init__(
        self, settings: FormatSettings, template: Template, stops: Collection[str]
    ) -> None:
        turns = Turns(template, stops)
        self.reasoning, self.calls = _choose(settings, turns)
        reasoning, calls = self.reasoning.value, self.calls.value
        self._by_opening = {
            turns.vocabulary.to_symbols(tag): parser
            for tag, parser in _reasoning_by_opening(reasoning, turns).items()
        }
        has_no_format = not (calls or settings.tool_call_parser or turns.call)
        is_told_how = has_no_format and not Probes(template).shows_tools()
        self.call_parser = _PLAIN_PARSER if is_told_how else calls
        """Also for a template that knows nothing of tools, whose model is told how to call one."""
        self.loses_calls = not (self.call_parser or settings.tool_call_parser)
        """Whether every call would arrive as content, though nobody asked for that."""
        # Whoever asks for no parser wants the text as it is.
        is_raw = settings.reasoning_parser == "none"
        self.misses_thought = not is_raw and not reads_thought(turns, reasoning)
        self.misreads_answer = not (is_raw or reads_reasoning(turns, reasoning))
        self.misreads_calls = (
            settings.tool_call_parser != "none"
            and turns.call is not None
            and not (calls and reads_calls(turns, reasoning, calls))
        )
        fields = as_object(as_object(template.files.response_template).get("fields"))
        self.ignores_response_template = bool(
            ("tool_calls" in fields and not (calls or settings.tool_call_parser))
            or (fields.keys() & THOUGHT_FIELDS and not (reasoning.reasons or is_raw))
        )
        self.misses_call_after_text = bool(
            calls
            and self.calls.name == INFERRED
            and turns.answer_and_call
            and not finds_calls(turns, turns.answer_and_call, reasoning, calls)
        )

    def reasoning_after(self, tail: str) -> Reasoning:
        """The parser for a prompt that ends so, with its control tokens as symbols."""
        for opening, parser in self._by_opening.items():
            if tail.rstrip().endswith(opening):
                return parser
        return self.reasoning.value


def _choose(
    settings: FormatSettings, turns: Turns
) -> tuple[Decision[Reasoning], Decision[Calls | None]]:
    declared, file = _declared(settings), str(settings.format_file)
    reasoning = (
        Decision(declared.reasoning, file, _FROM_FILE)
        if declared.reasoning
        else _ReasoningChooser(turns).choose(settings.reasoning_parser)
    )
    reasoning = reasoning._replace(value=_reasoning_up_to_stop(reasoning.value, turns.stops))
    calls: Decision[Calls | None] = (
        Decision(declared.calls, file, _FROM_FILE)
        if declared.calls
        else _CallChooser(turns, reasoning.value).choose(settings.tool_call_parser)
    )
    needed = calls.value.reasoning_parser if calls.value else None
    if needed and not issubclass(reasoning.value, REASONING_PARSERS[needed]):
        raise SetupError(
            f"{calls.name} calls are read by the {needed} reasoning parser. "
            "Use that one, or add --tool-call-parser none."
        )
    return reasoning, calls._replace(value=_calls_up_to_stop(calls.value, turns.stops))


def _declared(settings: FormatSettings) -> Declared:
    if not (file := settings.format_file):
        return Declared()
    declared = read_format_file(Path(file))
    for flag, is_given_twice in (
        ("--reasoning-parser", declared.reasoning and settings.reasoning_parser),
        ("--tool-call-parser", declared.calls and settings.tool_call_parser),
    ):
        if is_given_twice:
            raise SetupError(f"{file} declares what {flag} names. Leave one of them out.")
    return declared


class _ReasoningChooser:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._template = turns.template
        self._fits = partial(reads_reasoning, turns)

    def choose(self, wanted: str | None) -> Decision[Reasoning]:
        if wanted == RESPONSE_TEMPLATE:
            return _demanded(self._from_config(), "--reasoning-parser", "reasoning")
        if name := wanted or self._template.reasoning_parser:
            parser = _named(registries.REASONING_PARSERS, name, "--reasoning-parser")
            reason = "--reasoning-parser names it" if wanted else "it belongs to the template"
            return Decision(parser, name, reason)
        fitting = (choice for choice in self._candidates() if self._fits(choice.value))
        none = Decision[Reasoning](NoReasoning, "none", "the template shows no reasoning")
        return next(fitting, None) or next(iter(self._recognised), none)

    def _candidates(self) -> Iterator[Decision[Reasoning]]:
        if self._turns.thought:
            declared = {choice.value: choice.name for choice in self._recognised}
            for parser, name in (declared | _distinct(registries.REASONING_PARSERS)).items():
                reason = "it reads back the thought that the template writes"
                yield Decision(self._respaced(parser), name, reason)
        # One that has only an answer must not hide the tags of a thought.
        yield from (choice for choice in self._from_config() if choice.value.reasons)
        yield from self._recognised
        yield from self._from_config()
        if self._inferred:
            reason = "it reads back the turns that the template writes"
            yield Decision(self._inferred, INFERRED, reason)

    @cached_property
    def _recognised(self) -> list[Decision[Reasoning]]:
        # A model goes on reasoning under a template that is not its own.
        source = "\n".join((self._template.source, *self._template.files.templates.values()))
        return [
            Decision(parser, name, evidence)
            for parser, name in _distinct(registries.REASONING_PARSERS).items()
            if (evidence := parser.recognise(source, self._turns.vocabulary))
        ]

    @cached_property
    def _inferred(self) -> Reasoning | None:
        parsers = _built(inference.reasoning_guesses(self._turns), _reasoning_parser)
        return next(filter(self._fits, parsers), None)

    def _from_config(self) -> Iterator[Decision[Reasoning]]:
        if spec := self._template.files.response_template:
            guesses = response_template.reasoning_guesses(spec, self._turns.stops)
            for parser in _built(guesses, _reasoning_parser):
                yield Decision(self._respaced(parser), RESPONSE_TEMPLATE, _FROM_CONFIG)

    def _respaced(self, parser: Reasoning) -> Reasoning:
        if not (form := reasoning_format(parser)) or not self._inferred:
            return parser
        fitted = _respaced(form, reasoning_format(self._inferred))
        return parser if fitted == form else reasoning_parser(fitted)


class _CallChooser:
    def __init__(self, turns: Turns, reasoning: Reasoning) -> None:
        self._turns = turns
        self._template = turns.template
        self._reasoning = reasoning
        self._fits = partial(reads_calls, turns, reasoning)

    def choose(self, wanted: str | None) -> Decision[Calls | None]:
        if wanted == RESPONSE_TEMPLATE:
            return _demanded(self._from_config(), "--tool-call-parser", "calls")
        if name := wanted or self._template.tool_call_parser:
            reason = "--tool-call-parser names it" if wanted else "it belongs to the template"
            if name == "none":
                return Decision(None, name, reason)
            parser = _named(registries.TOOL_PARSERS, name, "--tool-call-parser")
            return Decision(self._respaced(parser), name, reason)
        none = Decision[Calls | None](None, "none", "the template writes no known call format")
        return next(self._choices(), none)

    def _choices(self) -> Iterator[Decision[Calls | None]]:
        if name := self._reasoning.tool_call_parser:
            yield Decision(
                registries.TOOL_PARSERS[name], name, "it belongs to the reasoning parser"
            )
        declared = {
            parser: name
            for parser, name in _distinct(registries.TOOL_PARSERS).items()
            if not (needed := parser.reasoning_parser)
            or issubclass(self._reasoning, registries.REASONING_PARSERS[needed])
        }
        turns = self._turns
        close = [p for p in declared if finds_calls(turns, turns.word_call, self._reasoning, p)]
        reason = "it reads back the calls that the template writes"
        for parser in close:
            if self._fits(fitted := self._respaced(parser)):
                yield Decision(fitted, declared[parser], reason)
        for choice in self._from_config():
            if not self._turns.call or (choice.value and self._fits(choice.value)):
                yield choice
        if self._inferred:
            yield Decision(self._inferred, INFERRED, reason)
        for parser in close:
            yield Decision(parser, declared[parser], "it finds a call that the template writes")
        prompt = Probes(self._template).with_tools()
        for parser, name in declared.items():
            if parser.hint and parser.hint in prompt:
                yield Decision(parser, name, "the template asks for its format")

    @cached_property
    def _inferred(self) -> Calls | None:
        parsers = _built(inference.call_guesses(self._turns, self._reasoning), _call_parser)
        return next(filter(self._fits, parsers), None)

    def _from_config(self) -> Iterator[Decision[Calls | None]]:
        if spec := self._template.files.response_template:
            guesses = response_template.call_guesses(spec, self._turns.stops)
            for parser in _built(guesses, _call_parser):
                yield Decision(self._respaced(parser), RESPONSE_TEMPLATE, _FROM_CONFIG)

    def _respaced(self, parser: Calls) -> Calls:
        if not (forms := call_formats(parser)):
            return parser
        inferred = next(iter(call_formats(self._inferred)), None)
        fitted = tuple(_respaced(form, inferred) for form in forms)
        return parser if fitted == forms else call_parser(*fitted)


def _named(registry: Registry[T], name: str, flag: str) -> T:
    if name not in registry:
        raise SetupError(
            f"There is no {flag[2:].removesuffix('-parser')} parser {name!r}. Choose from: "
            f"{', '.join(registry)}. Or leave {flag} out: the format is then inferred from the "
            "template, as `tokenway check` shows. Or declare it in a file for --format-file."
        )
    return registry[name]


def _distinct(registry: Registry[T]) -> dict[T, str]:
    """Each parser with the first of its names."""
    found: dict[T, str] = {}
    for name in registry:
        found.setdefault(registry[name], name)
    return found


def _built(guesses: Iterable[Json], build: Callable[[Json], T]) -> Iterator[T]:
    """The parsers of those guesses that are valid declarations."""
    for fields in guesses:
        try:
            parser = build(fields)
        except ValueError:
            continue
        yield parser


def _reasoning_parser(fields: Json) -> Reasoning:
    return reasoning_parser(ReasoningFormat(**fields))


def _call_parser(fields: Json) -> Calls:
    return call_parser(CallFormat(**fields))


def _demanded(choices: Iterator[Decision[T]], flag: str, part: str) -> Decision[T]:
    if choice := next(choices, None):
        return choice
    raise SetupError(
        f"{flag} {RESPONSE_TEMPLATE}: the tokenizer's config has no response_template whose {part} "
        "can be read. Leave the flag out, or declare the format in a file for --format-file."
    )


def _respaced(declared: Form, inferred: Form | None) -> Form:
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


def _reasoning_by_opening(parser: Reasoning, turns: Turns) -> dict[str, Reasoning]:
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


def _reasoning_up_to_stop(parser: Reasoning, stops: Collection[str]) -> Reasoning:
    form = reasoning_format(parser)
    return reasoning_parser(cut) if form and (cut := _up_to_stop(form, stops)) != form else parser


def _calls_up_to_stop(parser: Calls | None, stops: Collection[str]) -> Calls | None:
    forms = call_formats(parser)
    cut = tuple(_up_to_stop(form, stops) for form in forms)
    return parser if cut == forms else call_parser(*cut)
