"""Characters that travel through a template and are taken out before encoding.

They are lone surrogates, which no valid request holds.
"""

import re

from tokenway.tokens.patterns import SLICE

GUARD = "\udfff"
"""Breaks up a control string that a user typed."""
CUT = "\udffe"
"""Where the prompt ends when the final message is continued."""
SPAN_START, SPAN_END = "\udffd", "\udffc"
"""Around the text that truncation may shorten."""
THOUGHT = "\udffb"
"""Stands in for a replayed turn's reasoning, to see whether the template keeps it."""
MESSAGE = "\udffa"
"""Where a message starts, to see where the turn before it ends."""
BEFORE_TURN = "\udff8"
"""In the last message before a replayed turn, whose end can only come later."""
OWN = "\udff9"
"""Inside a control string that stands in a Jinja template's source."""

SURROGATE = re.compile("[\ud800-\udfff]")


def unguard(text: str) -> str:
    return without(GUARD, text)


def without(mark: str, text: str) -> str:
    if mark not in text:  # Which is found several times faster than `replace` finds it.
        return str(text)
    return "".join(text[at : at + SLICE].replace(mark, "") for at in range(0, len(text), SLICE))


def enclose(text: str, start: str, end: str = "") -> str:
    """Puts marks inside the outer whitespace, so that a template can still trim it."""
    core = text.strip()
    lead = len(text) - len(text.lstrip())
    return f"{text[:lead]}{start}{core}{end}{text[lead + len(core) :]}"
