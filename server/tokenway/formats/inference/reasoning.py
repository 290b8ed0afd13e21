"""Guesses how a turn holds its thought and its answer, from where the probes' texts stand."""

import re
from collections.abc import Iterator
from os.path import commonprefix

from tokenway.core.conversation import Json
from tokenway.formats.pieces import THOUGHT_TAG
from tokenway.formats.turns import CONTENT, NAME, THOUGHT, Turn, Turns
from tokenway.parsers.markup import leading_space, tags

_CLOSINGS = [
    (r"^([<\[◁])", r"\1/"),
    (r"^(<[|｜])", r"\1/"),
    (r"start|begin", "end"),
    (r"START|BEGIN", "END"),
    (r"open", "close"),
    (r"^<([|｜])(.*)>$", r"<\2\1>"),
]
"""The ways in which a closing tag is made of an opening one."""
_PLAIN = {"answer": "{content}", "ending": ""}


def guesses(turns: Turns) -> Iterator[Json]:
    """The fields of declarations, the likeliest first."""
    if turns.answer is None:
        return
    if turns.thought:
        yield from _messages(turns, turns.thought, turns.answer)
        thoughts = _written_thoughts(turns, turns.thought)
    else:
        thoughts = _mentioned_thoughts(turns)
    for thought in thoughts:
        yield {"thought": thought, **_answer(turns, turns.answer, thought)}
    if not turns.thought and (fields := _answer(turns, turns.answer, "")) != _PLAIN:
        yield fields


def _messages(turns: Turns, turn: Turn, answer: Turn) -> Iterator[Json]:
    """A turn is a run of messages if the end of the prompt comes again after the thought."""
    header, _, rest = turn.output.partition(THOUGHT)
    start = turns.pieces.from_last_tag(turn.before)
    if not (header.strip() and start and start in rest):
        return
    answer_header, _, ending = answer.output.partition(CONTENT)
    fields = {
        "thought": header + "{reasoning}",
        "answer": answer_header + "{content}",
        "separator": rest.partition(start)[0] + start,
        "ending": ending,
    }
    last_message = turns.call.output.rpartition(fields["separator"])[2] if turns.call else ""
    pieces = turns.pieces.split(last_message)
    ends = [place + 1 for place, piece in enumerate(pieces) if turns.pieces.is_tag(piece)]
    # A call's header ends in the tag that ends an answer's, or else in its first.
    last_tag = turns.pieces.from_last_tag(answer_header).strip()
    for end in [end for end in ends if pieces[end - 1] == last_tag][:1] or ends[:1]:
        if (call := "".join(pieces[:end])) != answer_header.rstrip():
            yield fields | {"call": call.replace(NAME, "{name}") + "{calls}"}
    yield fields


def _opening(turns: Turns, turn: Turn) -> str:
    written = turn.output.partition(THOUGHT)[0]
    if written.strip():
        return written
    pieces, text = turns.pieces, turn.before + written
    if turns.answer and turns.answer.before == text and turns.answer.output.startswith(CONTENT):
        return ""  # An answer starts in the same place, so nothing there opens a thought.
    # The prompt has opened the thought: with its last tag, or with all that the switch changes.
    last = pieces.from_last_tag(text)
    common = pieces.common_start(text, turns.prompt(thinking=False) or text)
    changed = text[len(common) :]
    if len(changed) > len(last) and changed[0].isalnum():
        return pieces.from_last_tag(common) + changed
    return last


def _written_thoughts(turns: Turns, turn: Turn) -> Iterator[str]:
    """What follows a thought closes it and may open what comes next, so each cut is a guess."""
    opening, after = _opening(turns, turn), turn.output.partition(THOUGHT)[2]
    after = re.split(f"{CONTENT}|{NAME}", after)[0]
    answer_end = turns.answer.output.partition(CONTENT)[2] if turns.answer else ""
    cuts = [cut for cut, is_clean in turns.pieces.cuts(after).items() if is_clean]
    closings = [after[:cut] + leading_space(after[cut:]) for cut in cuts if after[:cut].strip()]
    # An answer with nothing after it seldom has a tag before it.
    is_all_closing = turn is turns.thought_and_answer and not answer_end.strip()
    for closing in dict.fromkeys(closings[::-1] if is_all_closing else closings):
        yield f"{opening}{{reasoning}}{closing}"


def _mentioned_thoughts(turns: Turns) -> Iterator[str]:
    """For a template that drops past thoughts: pairs of tags of which it writes or removes one."""
    prompts = turns.prompt(thinking=True) + turns.prompt(thinking=False)
    mentioned = dict.fromkeys(THOUGHT_TAG.findall(prompts + turns.template.source))
    known = mentioned | dict.fromkeys(filter(THOUGHT_TAG.fullmatch, turns.vocabulary.controls))
    for opening in known:
        for pattern, replacement in _CLOSINGS:
            closing = re.sub(pattern, replacement, opening, count=1)
            is_mentioned = opening in mentioned or closing in mentioned
            if closing != opening and closing in known and is_mentioned:
                yield f"{opening}{{reasoning}}{closing}"
    opened = re.search(r"<([\w:]+)>\s*\Z", turns.prompt(thinking=True))
    if opened and THOUGHT_TAG.match(opened[0]):
        yield f"{opened[0]}{{reasoning}}</{opened[1]}>"


def _answer(turns: Turns, turn: Turn, thought: str) -> Json:
    before, _, after = (turns.thought_and_answer or turn).output.partition(CONTENT)
    closing = thought.partition("{reasoning}")[2]
    if closing.strip() and closing.strip() in before:
        before = before.partition(closing if closing in before else closing.strip())[2]
    # What ends a turn of calls too is no part of the answer's own tags.
    call = turns.call.output if turns.call else ""
    common = commonprefix([tags(after)[::-1], tags(call)[::-1]])
    ending = after[after.rindex(common[-1]) :] if common else ""
    answer = f"{before}{{content}}{after.removesuffix(ending)}"
    return {"answer": answer.strip(" "), "ending": ending}
