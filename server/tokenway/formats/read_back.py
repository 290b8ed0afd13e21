"""Whether parsers get back exactly what went into the turns that a template wrote."""

import json
from collections.abc import Iterable

from tokenway.core.conversation import parse_arguments
from tokenway.core.events import Answer, fold
from tokenway.formats.pieces import THOUGHT_TAG
from tokenway.formats.turns import AWKWARD, THOUGHT, TOOL, Turn, Turns
from tokenway.parsers.declared_reasoning import reasoning_format
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import ReasoningParser, Start
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.tools import ToolParser

Reasoning = type[ReasoningParser]
Calls = type[ToolParser]


def _read(
    turns: Turns, turn: Turn, reasoning: Reasoning, calls: Calls | None
) -> tuple[Answer, list[str]]:
    symbols = turns.vocabulary.to_symbols
    out = Output(turns.vocabulary, keep_special=True, may_drift=False)
    before, form = turn.before, reasoning_format(reasoning)
    # Where no tag opens a thought, every turn starts in one, which this turn has lost.
    if form and form.thought.startswith("{reasoning}") and not turn.message.reasoning:
        before += form.thought.removeprefix("{reasoning}")
    parser = reasoning(out, Start(symbols(before), None, (TOOL,), calls))
    parser.feed(symbols(turn.output))
    # A last tag that is missing is no slip: some templates close a block only after two calls.
    slips = list(out.malformed)
    parser.finish(cut_off=False)
    return fold(out.events), slips


def _has_the_calls(answer: Answer, turn: Turn) -> bool:
    found = [(call.name, parse_arguments(call.arguments)) for call in answer.tool_calls]
    wanted = [(call.name, call.values) for call in turn.message.calls]
    # Unlike ==, this tells true from 1.
    return json.dumps(found, sort_keys=True) == json.dumps(wanted, sort_keys=True)


def _reads_all(
    turns: Turns, some: Iterable[Turn | None], reasoning: Reasoning, calls: Calls | None
) -> bool:
    """Spaces at the ends do not count, since tokenizers put them there and take them away."""
    for turn in filter(None, some):
        answer, malformed = _read(turns, turn, reasoning, calls)
        texts = [(text or "").strip(" ") for text in (answer.reasoning, answer.content)]
        is_same = texts == [turn.message.reasoning or "", turn.message.text()]
        if malformed or not (is_same and _has_the_calls(answer, turn)):
            return False
    return True


def reads_thought(turns: Turns, reasoning: Reasoning) -> bool:
    """Whether any thought that the template writes, or opens in a prompt, is taken for one."""
    if some := [turn for turn in (turns.thought_and_answer, turns.thought_and_call) if turn]:
        thoughts = (_read(turns, turn, reasoning, None)[0].reasoning or "" for turn in some)
        return all(thought.strip(" ") == THOUGHT for thought in thoughts)
    prompt = turns.prompt(thinking=True)
    parser = reasoning(Output(turns.vocabulary), Start(turns.vocabulary.to_symbols(prompt)))
    is_understood = parser.reasons and (parser.thinking or parser.answering)
    return is_understood or not THOUGHT_TAG.fullmatch(turns.pieces.from_last_tag(prompt).strip())


def reads_reasoning(turns: Turns, reasoning: Reasoning) -> bool:
    answers = (turns.thought_and_answer, turns.answer, turns.direct_answer)
    return _reads_all(turns, answers, reasoning, None) and reads_thought(turns, reasoning)


def finds_calls(turns: Turns, turn: Turn | None, reasoning: Reasoning, calls: Calls) -> bool:
    """Whatever else comes with them."""
    return turn is not None and _has_the_calls(_read(turns, turn, reasoning, calls)[0], turn)


def reads_calls(turns: Turns, reasoning: Reasoning, calls: Calls) -> bool:
    if not (turns.call and _reads_all(turns, [turns.call], reasoning, calls)):
        return False
    some = [turns.word_call, turns.typed_call, turns.empty_call, turns.two_calls]
    # A template that puts a string between quotes without escaping it cannot write every call.
    if (turn := turns.awkward_call) and not any(
        f"{quote}{AWKWARD['text_key']}{quote}" in turn.output for quote in "'\""
    ):
        some.append(turn)
    return _reads_all(turns, some, reasoning, calls)


def answer_text(turns: Turns, turn: Turn | None, reasoning: Reasoning) -> str:
    """What a call parser would be given."""
    pieces: list[str] = []

    class Collector(ToolParser):
        openers = ()

        def parse(self) -> Reading[None]:
            yield from self.until(into=pieces.append)

        def block(self, opener: str) -> Reading[None]:
            raise Malformed

    if turn:
        _read(turns, turn, reasoning, Collector)
    return turns.vocabulary.from_symbols("".join(pieces)).strip()
