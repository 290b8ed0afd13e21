"""How a template is told whether to think, and how hard.

Makers name these variables and their values freely. So each variable of a Jinja template that
could be one is tried with the usual values, and counts if the prompt changes.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tokenway.core.conversation import Conversation, Json, Message

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_ABOUT_THINKING = re.compile("think|reason|deliberat", re.IGNORECASE)
_ABOUT_EFFORT = re.compile("effort|(think|reason).*(strength|level|depth)", re.IGNORECASE)
_ABOUT_THE_PAST = re.compile("preserv|keep|retain|clear|truncat|strip|drop|history|past")
_A_NUMBER = re.compile("budget|tokens|length|limit|max_|min_")
_NEGATED = re.compile("no_?think|no_|disable|skip|without")
_ON_WORDS = ("enabled", "enable", "on", "think", "thinking", "/think")
_OFF_WORDS = ("disabled", "disable", "off", "none", "no_think", "nothink", "/no_think", "chat")
_NONSENSE = "zqzq"

_Render = Callable[[Json], str]
"""The prompt for one question under these variables; empty if the template refuses them."""

_ON_IN_TEXT, _OFF_IN_TEXT = "/think", ("/no_think", "/nothink")
_QUESTION = (Message("user", ("a",)),)


@dataclass(frozen=True)
class ThinkingControls:
    """Each choice of a request, as the template's own variables."""

    on: Json = field(default_factory=dict)
    off: Json = field(default_factory=dict)
    adaptive: Json = field(default_factory=dict)
    """For a mode in which the model decides."""
    efforts: Mapping[str, Json] = field(default_factory=dict)
    """Empty for a model without levels."""

    def variables(self, thinking: bool | None, effort: str | None) -> Json:
        if thinking is False:
            return self.off
        return {**(self.on if thinking else {}), **self.efforts.get(effort or "", {})}

    def take_choices(self, options: Json) -> tuple[dict[str, bool], str | None, Json]:
        """The switches and the effort that `options` set by these names, and the other options."""
        switches: dict[str, bool] = {}
        effort, others = None, {}
        for name, value in options.items():
            levels = [level for level, own in self.efforts.items() if _sets(own, name, value)]
            if _sets(self.off, name, value):
                switches[name] = False
            elif levels and name != "reasoning_effort":
                effort = levels[0]
            elif _sets(self.on, name, value) and not levels:
                switches[name] = True
            else:
                others[name] = value
        return switches, effort, others

    def nearest_effort(self, effort: str) -> str:
        """Of two that are equally near, the higher."""
        wanted = EFFORTS.index(effort)
        levels = [level for level in reversed(EFFORTS) if level in self.efforts]
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted), default=effort)

    def findings(self) -> dict[str, str]:
        def spelled(variables: Json) -> str:
            pairs = (f"{name}={json.dumps(value)}" for name, value in variables.items())
            return ", ".join(pairs) or "the default"

        found = {}
        if self.off:
            found["thinking on"], found["thinking off"] = spelled(self.on), spelled(self.off)
        if self.efforts:
            names = sorted({name for variables in self.efforts.values() for name in variables})
            through = f" (through {', '.join(names)})" if names else ""
            found["efforts"] = ", ".join(self.efforts) + through
        return found


def _sets(variables: Json, name: str, value: object) -> bool:
    return name in variables and type(value) is type(variables[name]) and value == variables[name]


def find_controls(
    names: Collection[str], words: Collection[str], render: _Render
) -> ThinkingControls:
    """`names` are the variables that the template reads, and `words` its string constants."""
    budgets = sorted(name for name in names if _ABOUT_THINKING.search(name) and "budget" in name)
    names = sorted(
        name for name in names if not (_ABOUT_THE_PAST.search(name) or _A_NUMBER.search(name))
    )
    about_effort = [name for name in names if _ABOUT_EFFORT.search(name)]
    on: Json = {}
    off: Json = {}
    for name in names:
        could_switch = _ABOUT_THINKING.search(name) and name not in about_effort
        if could_switch and (values := _switch_values(name, words, render)):
            on[name], off[name] = values
    adaptive = {n: "adaptive" for n in on if isinstance(on[n], str) and "adaptive" in words}

    def render_on(variables: Json) -> str:
        return render(on | variables)

    efforts = _flagged_levels(about_effort, render_on)
    for name in about_effort:
        efforts = efforts or _named_levels(name, words, render_on)
    if not off:
        on, off = _effort_as_switch(about_effort, efforts, words, render)
    return ThinkingControls(on, off or _budget_as_switch(budgets, render), adaptive, efforts)


def _switch_values(
    name: str, words: Collection[str], render: _Render
) -> tuple[bool, bool] | tuple[str, str] | None:
    def switches(on: bool | str, off: bool | str) -> bool:
        prompts = render({name: on}), render({name: off})
        return all(prompts) and prompts[0] != prompts[1]

    unknown = render({name: _NONSENSE})

    def best(usual: tuple[str, ...]) -> str | None:
        """A word that has an effect of its own, or else one that the template at least names."""
        named = [word for word in usual if word in words and render({name: word})]
        return min(named, key=lambda word: render({name: word}) == unknown, default=None)

    on, off = best(_ON_WORDS), best(_OFF_WORDS)
    is_printed = _NONSENSE in unknown.lower()
    if (on and off) or not is_printed:
        # Where only one mode is named, any other word selects the other.
        on, off = on or _ON_WORDS[0], off or _OFF_WORDS[0]
        if switches(on, off):
            return on, off
    if not is_printed and switches(True, False):
        return (False, True) if _NEGATED.match(name) else (True, False)
    return None


def _flagged_levels(names: Collection[str], render: _Render) -> dict[str, Json]:
    """Levels that each have a flag, as `low_effort`. With no flag set, the effort is high."""
    flags = {level: f"{level}_effort" for level in EFFORTS if f"{level}_effort" in names}
    found = {
        level: {flag: True} for level, flag in flags.items() if render({flag: True}) != render({})
    }
    return found and {level: found.get(level, {}) for level in EFFORTS if level in (*found, "high")}


def _named_levels(name: str, words: Collection[str], render: _Render) -> dict[str, Json]:
    """A template refuses a level that it lacks, or prints any, or falls back on its default."""
    fallback = render({name: _NONSENSE})
    prompts = {level: prompt for level in EFFORTS if (prompt := render({name: level}))}
    levels = [level for level, prompt in prompts.items() if prompt != fallback]
    if not levels:
        return {}
    # The default is a level too, whether or not the template names it, unless it is not to think.
    as_fallback = [level for level in prompts if level not in levels]
    named = [level for level in as_fallback if level in words]
    is_off = any(word in words and render({name: word}) == fallback for word in _OFF_WORDS)
    unnamed = [level for level in ("high", "medium") if level in as_fallback and not is_off]
    levels += named or unnamed[:1]
    return {level: {name: level} for level in EFFORTS if level in levels}


def _effort_as_switch(
    names: Collection[str], efforts: Mapping[str, Json], words: Collection[str], render: _Render
) -> tuple[Json, Json]:
    """On and off, for a template in which not thinking is one of the levels."""
    for name in names:
        on = efforts.get(ThinkingControls(efforts=efforts).nearest_effort("high"), {name: "high"})
        for word in (word for word in _OFF_WORDS if word in words):
            if (prompt := render({name: word})) and prompt != render(on):
                return on if prompt == render({}) else {}, {name: word}
    return {}, {}


def _budget_as_switch(names: Collection[str], render: _Render) -> Json:
    """Off, for a template that has a prompt of its own for a budget of 0."""
    for name in names:
        none, some = (render({name: budget}) for budget in (0, 512))
        if none and some and none not in (render({}), some.replace("512", "0")):
            return {name: 0}
    return {}


@dataclass(frozen=True)
class TextSwitch:
    """A thinking switch that a template reads from the text of a message, as `/no_think`."""

    on: str
    """Empty if the template has no word for it."""
    off: str
    role: Literal["user", "system"]

    def written_into(self, messages: tuple[Message, ...], *, thinking: bool) -> tuple[Message, ...]:
        """The latest word counts, so it goes into the last message that can have it."""
        if not (word := self.on if thinking else self.off):
            return messages
        users = (at for at in reversed(range(len(messages))) if messages[at].role == "user")
        at = next(users, None) if self.role == "user" else None
        if at is None and not messages[0].is_instruction:
            return (Message("system", (word,)), *messages)
        at = at or 0
        return (*messages[:at], messages[at].with_more((word,), " "), *messages[at + 1 :])

    def findings(self) -> dict[str, str]:
        place = "in the last user message" if self.role == "user" else "in the system text"
        on = f"{self.on} {place}" if self.on else "the default"
        return {"thinking on": on, "thinking off": f"{self.off} {place}"}


def find_text_switch(
    words: Collection[str], render: Callable[[Conversation], str]
) -> TextSwitch | None:
    """`words` are the template's string constants. `render` gives no text if it refuses."""
    if not (off := next((word for word in _OFF_IN_TEXT if word in words), None)):
        return None

    def prompt(switch: TextSwitch, *, thinking: bool) -> str:
        return render(Conversation(switch.written_into(_QUESTION, thinking=thinking)))

    on = _ON_IN_TEXT if _ON_IN_TEXT in words else ""
    for switch in (TextSwitch(on, off, "user"), TextSwitch(on, off, "system")):
        switched_on, switched_off = (prompt(switch, thinking=mode) for mode in (True, False))
        # A word that stayed in a user's message would be gone from it in the next turn's prompt.
        if not (switched_on and switched_off) or (switch.role == "user" and off in switched_off):
            continue
        if switched_on.replace(on, "").split() != switched_off.replace(off, "").split():
            return switch
    return None
