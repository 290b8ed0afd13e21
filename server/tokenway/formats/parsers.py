"""A model's two parsers, and what they fail to read of the turns that its template writes."""

from collections.abc import Collection
from pathlib import Path

from tokenway.config.settings import FormatSettings
from tokenway.core.errors import SetupError
from tokenway.formats.detect import Choice
from tokenway.formats.format_file import Declared, read_format_file
from tokenway.formats.inference.reasoning import THOUGHT_TAG
from tokenway.formats.parser_choice import CallChooser, ReasoningChooser
from tokenway.formats.read_back import Calls, Reasoning, reads_calls, reads_reasoning, reads_thought
from tokenway.formats.registries import REASONING_PARSERS
from tokenway.formats.turns import Turns
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import Start
from tokenway.templates.base import Template

_FROM_FILE = "--format-file declares it"


class Parsers:
    def __init__(self, settings: FormatSettings, template: Template, stops: Collection[str]) -> None:
        turns, file = Turns(template, stops), settings.format_file
        declared = read_format_file(Path(file)) if file else Declared()
        flags = {
            "--reasoning-parser": declared.reasoning and settings.reasoning_parser,
            "--tool-call-parser": declared.calls and settings.tool_call_parser,
        }
        for flag in filter(flags.get, flags):
            raise SetupError(f"{file} declares what {flag} names. Leave one of them out.")
        self.reasoning: Choice[Reasoning] = (
            Choice(declared.reasoning, str(file), _FROM_FILE)
            if declared.reasoning
            else ReasoningChooser(turns).choose(settings.reasoning_parser)
        )
        reasoning = self.reasoning.value
        self.calls: Choice[Calls | None] = (
            Choice(declared.calls, str(file), _FROM_FILE)
            if declared.calls
            else CallChooser(turns, reasoning).choose(settings.tool_call_parser)
        )
        calls = self.calls.value
        needed = calls and calls.reasoning_parser
        if needed and not issubclass(reasoning, REASONING_PARSERS[needed]):
            raise SetupError(
                f"{self.calls.name} calls are read by the {needed} reasoning parser. "
                "Use that one, or add --tool-call-parser none."
            )
        # Whoever asks for no parser wants the text as it is.
        is_raw = settings.reasoning_parser == "none"
        self.misses_thought = not is_raw and _misses_thought(turns, reasoning)
        self.misreads_answer = not (is_raw or reads_reasoning(turns, reasoning))
        self.misreads_calls = (
            settings.tool_call_parser != "none"
            and turns.call is not None
            and not (calls and reads_calls(turns, reasoning, calls))
        )


def _misses_thought(turns: Turns, reasoning: Reasoning) -> bool:
    """Whether the template writes or opens a thought that the parser does not take for one."""
    if turns.thought:
        return not reads_thought(turns, reasoning)
    prompt = turns.prompt(thinking=True) or ""
    parser = reasoning(Output(turns.vocabulary), Start(turns.vocabulary.to_symbols(prompt)))
    is_understood = parser.reasons and (parser.thinking or parser.answering)
    return bool(THOUGHT_TAG.match(turns.pieces.from_last_tag(prompt))) and not is_understood
