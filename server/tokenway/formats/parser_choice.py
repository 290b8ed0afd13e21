"""Chooses a model's parsers: by name, from a file, or by which one reads its template's turns."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import TypeVar

from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.core.registry import Registry
from tokenway.formats import registries
from tokenway.formats.detect import Choice
from tokenway.formats.fitting import respaced
from tokenway.formats.inference import calls as call_inference
from tokenway.formats.inference import reasoning as reasoning_inference
from tokenway.formats.inference import response_template
from tokenway.formats.probes import Probes
from tokenway.formats.read_back import (
    Calls,
    Reasoning,
    finds_calls,
    reads_calls,
    reads_reasoning,
)
from tokenway.formats.turns import Turns
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_formats, call_parser
from tokenway.parsers.declared_reasoning import reasoning_format, reasoning_parser
from tokenway.parsers.reasoning import NoReasoning

T = TypeVar("T")
INFERRED, RESPONSE_TEMPLATE = "inferred", "hf"
"""The second is vLLM's name for a parser that follows the `response_template`."""
_FROM_CONFIG = "the tokenizer's config has a response_template"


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


class ReasoningChooser:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._template = turns.template
        self._fits = partial(reads_reasoning, turns)

    def choose(self, wanted: str | None) -> Choice[Reasoning]:
        if wanted == RESPONSE_TEMPLATE:
            return _demanded(self._from_config(), "--reasoning-parser", "reasoning")
        if name := wanted or self._template.reasoning_parser:
            parser = _named(registries.REASONING_PARSERS, name, "--reasoning-parser")
            reason = "--reasoning-parser names it" if wanted else "it belongs to the template"
            return Choice(parser, name, reason)
        fitting = (choice for choice in self._candidates() if self._fits(choice.value))
        none = Choice[Reasoning](NoReasoning, "none", "the template shows no reasoning")
        return next(fitting, None) or next(iter(self._recognised), none)

    def _candidates(self) -> Iterator[Choice[Reasoning]]:
        if self._turns.thought:
            declared = {choice.value: choice.name for choice in self._recognised}
            for parser, name in (declared | _distinct(registries.REASONING_PARSERS)).items():
                reason = "it reads back the thought that the template writes"
                yield Choice(self._respaced(parser), name, reason)
        # One that has only an answer must not hide the tags of a thought.
        yield from (choice for choice in self._from_config() if choice.value.reasons)
        yield from self._recognised
        yield from self._from_config()
        if self._inferred:
            reason = "it reads back the turns that the template writes"
            yield Choice(self._inferred, INFERRED, reason)

    @cached_property
    def _recognised(self) -> list[Choice[Reasoning]]:
        # A model goes on reasoning under a template that is not its own.
        source = "\n".join((self._template.source, *self._template.files.templates.values()))
        return [
            Choice(parser, name, evidence)
            for parser, name in _distinct(registries.REASONING_PARSERS).items()
            if (evidence := parser.recognise(source, self._turns.vocabulary))
        ]

    @cached_property
    def _inferred(self) -> Reasoning | None:
        parsers = _built(reasoning_inference.guesses(self._turns), _reasoning_parser)
        return next(filter(self._fits, parsers), None)

    def _from_config(self) -> Iterator[Choice[Reasoning]]:
        if spec := self._template.files.response_template:
            guesses = response_template.reasoning_guesses(spec, self._turns.stops)
            for parser in _built(guesses, _reasoning_parser):
                yield Choice(self._respaced(parser), RESPONSE_TEMPLATE, _FROM_CONFIG)

    def _respaced(self, parser: Reasoning) -> Reasoning:
        if not (form := reasoning_format(parser)) or not self._inferred:
            return parser
        fitted = respaced(form, reasoning_format(self._inferred))
        return parser if fitted == form else reasoning_parser(fitted)


class CallChooser:
    def __init__(self, turns: Turns, reasoning: Reasoning) -> None:
        self._turns = turns
        self._template = turns.template
        self._reasoning = reasoning
        self._fits = partial(reads_calls, turns, reasoning)

    def choose(self, wanted: str | None) -> Choice[Calls | None]:
        if wanted == RESPONSE_TEMPLATE:
            return _demanded(self._from_config(), "--tool-call-parser", "calls")
        if name := wanted or self._template.tool_call_parser:
            reason = "--tool-call-parser names it" if wanted else "it belongs to the template"
            if name == "none":
                return Choice(None, name, reason)
            parser = _named(registries.TOOL_PARSERS, name, "--tool-call-parser")
            return Choice(self._respaced(parser), name, reason)
        none = Choice[Calls | None](None, "none", "the template writes no known call format")
        return next(self._choices(), none)

    def _choices(self) -> Iterator[Choice[Calls | None]]:
        if name := self._reasoning.tool_call_parser:
            yield Choice(registries.TOOL_PARSERS[name], name, "it belongs to the reasoning parser")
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
                yield Choice(fitted, declared[parser], reason)
        for choice in self._from_config():
            if not self._turns.call or (choice.value and self._fits(choice.value)):
                yield choice
        if self._inferred:
            yield Choice(self._inferred, INFERRED, reason)
        for parser in close:
            yield Choice(parser, declared[parser], "it finds a call that the template writes")
        prompt = Probes(self._template).with_tools()
        for parser, name in declared.items():
            if parser.hint and parser.hint in prompt:
                yield Choice(parser, name, "the template asks for its format")

    @cached_property
    def _inferred(self) -> Calls | None:
        parsers = _built(call_inference.guesses(self._turns, self._reasoning), _call_parser)
        return next(filter(self._fits, parsers), None)

    def _from_config(self) -> Iterator[Choice[Calls | None]]:
        if spec := self._template.files.response_template:
            guesses = response_template.call_guesses(spec, self._turns.stops)
            for parser in _built(guesses, _call_parser):
                yield Choice(self._respaced(parser), RESPONSE_TEMPLATE, _FROM_CONFIG)

    def _respaced(self, parser: Calls) -> Calls:
        if not (forms := call_formats(parser)):
            return parser
        inferred = next(iter(call_formats(self._inferred)), None)
        fitted = tuple(respaced(form, inferred) for form in forms)
        return parser if fitted == forms else call_parser(*fitted)


def _reasoning_parser(fields: Json) -> Reasoning:
    return reasoning_parser(ReasoningFormat(**fields))


def _call_parser(fields: Json) -> Calls:
    return call_parser(CallFormat(**fields))


def _demanded(choices: Iterator[Choice[T]], flag: str, part: str) -> Choice[T]:
    if choice := next(choices, None):
        return choice
    raise SetupError(
        f"{flag} {RESPONSE_TEMPLATE}: the tokenizer's config has no response_template whose {part} "
        "can be read. Leave the flag out, or declare the format in a file for --format-file."
    )
