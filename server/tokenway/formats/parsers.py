"""A model's two parsers, and what they fail to read of the turns that its template writes."""

from collections.abc import Collection
from pathlib import Path

from tokenway.config.settings import FormatSettings
from tokenway.core.errors import SetupError
from tokenway.formats.detect import Choice
from tokenway.formats.fitting import calls_up_to_stop, reasoning_by_opening, reasoning_up_to_stop
from tokenway.formats.format_file import Declared, read_format_file
from tokenway.formats.inference.response_template import THOUGHT_FIELDS
from tokenway.formats.parser_choice import INFERRED, CallChooser, ReasoningChooser
from tokenway.formats.probes import Probes
from tokenway.formats.read_back import (
    Calls,
    Reasoning,
    finds_calls,
    reads_calls,
    reads_reasoning,
    reads_thought,
)
from tokenway.formats.registries import REASONING_PARSERS
from tokenway.formats.repairs.tools import PLAIN_CALLS
from tokenway.formats.turns import Turns
from tokenway.grammars.lookup import as_object
from tokenway.parsers.declared_calls import call_parser
from tokenway.templates.base import Template

_FROM_FILE = "--format-file declares it"
_PLAIN_PARSER = call_parser(PLAIN_CALLS)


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


def _choose(
    settings: FormatSettings, turns: Turns
) -> tuple[Choice[Reasoning], Choice[Calls | None]]:
    declared, file = _declared(settings), str(settings.format_file)
    reasoning = (
        Choice(declared.reasoning, file, _FROM_FILE)
        if declared.reasoning
        else ReasoningChooser(turns).choose(settings.reasoning_parser)
    )
    reasoning = reasoning._replace(value=reasoning_up_to_stop(reasoning.value, turns.stops))
    calls: Choice[Calls | None] = (
        Choice(declared.calls, file, _FROM_FILE)
        if declared.calls
        else CallChooser(turns, reasoning.value).choose(settings.tool_call_parser)
    )
    needed = calls.value.reasoning_parser if calls.value else None
    if needed and not issubclass(reasoning.value, REASONING_PARSERS[needed]):
        raise SetupError(
            f"{calls.name} calls are read by the {needed} reasoning parser. "
            "Use that one, or add --tool-call-parser none."
        )
    return reasoning, calls._replace(value=calls_up_to_stop(calls.value, turns.stops))


class Parsers:
    def __init__(
        self, settings: FormatSettings, template: Template, stops: Collection[str]
    ) -> None:
        turns = Turns(template, stops)
        self.reasoning, self.calls = _choose(settings, turns)
        reasoning, calls = self.reasoning.value, self.calls.value
        self._by_opening = {
            turns.vocabulary.to_symbols(tag): parser
            for tag, parser in reasoning_by_opening(reasoning, turns).items()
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
