"""A model's two parsers, and what they fail to read of the turns that its template writes."""

from collections.abc import Collection
from pathlib import Path

from tokenway.config.settings import FormatSettings
from tokenway.core.errors import SetupError
from tokenway.formats.detect import Choice
from tokenway.formats.fitting import calls_up_to_stop, reasoning_up_to_stop
from tokenway.formats.format_file import Declared, read_format_file
from tokenway.formats.inference.response_template import THOUGHT_FIELDS
from tokenway.formats.parser_choice import INFERRED, CallChooser, ReasoningChooser
from tokenway.formats.probes import Probes
from tokenway.formats.read_back import (
    Calls,
    finds_calls,
    reads_calls,
    reads_reasoning,
    reads_thought,
)
from tokenway.formats.registries import REASONING_PARSERS
from tokenway.formats.repairs.tools import PLAIN_CALLS
from tokenway.formats.turns import Turns
from tokenway.parsers.declared_calls import call_parser
from tokenway.schemas.lookup import as_object
from tokenway.templates.base import Template

_FROM_FILE = "--format-file declares it"
_PLAIN_PARSER = call_parser(PLAIN_CALLS)


class Parsers:
    def __init__(
        self, settings: FormatSettings, template: Template, stops: Collection[str]
    ) -> None:
        turns, file = Turns(template, stops), settings.format_file
        declared = read_format_file(Path(file)) if file else Declared()
        flags = {
            "--reasoning-parser": declared.reasoning and settings.reasoning_parser,
            "--tool-call-parser": declared.calls and settings.tool_call_parser,
        }
        for flag in filter(flags.get, flags):
            raise SetupError(f"{file} declares what {flag} names. Leave one of them out.")
        chosen = (
            Choice(declared.reasoning, str(file), _FROM_FILE)
            if declared.reasoning
            else ReasoningChooser(turns).choose(settings.reasoning_parser)
        )
        reasoning = reasoning_up_to_stop(chosen.value, stops)
        self.reasoning = chosen._replace(value=reasoning)
        chosen_calls: Choice[Calls | None] = (
            Choice(declared.calls, str(file), _FROM_FILE)
            if declared.calls
            else CallChooser(turns, reasoning).choose(settings.tool_call_parser)
        )
        calls = calls_up_to_stop(chosen_calls.value, stops)
        self.calls = chosen_calls._replace(value=calls)
        has_no_format = not (calls or settings.tool_call_parser or turns.call)
        is_told_how = has_no_format and not Probes(template).shows_tools()
        self.call_parser = _PLAIN_PARSER if is_told_how else calls
        """Also for a template that knows nothing of tools, whose model is told how to call one."""
        needed = calls.reasoning_parser if calls else None
        if needed and not issubclass(reasoning, REASONING_PARSERS[needed]):
            raise SetupError(
                f"{self.calls.name} calls are read by the {needed} reasoning parser. "
                "Use that one, or add --tool-call-parser none."
            )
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
