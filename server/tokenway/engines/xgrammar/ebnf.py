"""Rules in xgrammar's EBNF, and those for text that cannot hold a control token.

xgrammar matches a control token against its spelling like any other token, so text has to exclude
those spellings. The shapes here are the ones for which it finds a token mask in about a
millisecond; with others that mean the same, each step of the whole batch can take a second.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from tokenway.schemas import regex
from tokenway.schemas.automata import Automaton
from tokenway.tokens.vocabulary import Vocabulary

_NUMBERED = re.compile(r"(\D{4,}?)\d.*", re.DOTALL)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def times(item: str, fewest: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"({item}){{{fewest},{'' if most is None else most}}}"


@cache
def _control_stems(vocabulary: Vocabulary) -> list[str]:
    """The control strings, with each run of numbered placeholders as the start that they share."""
    stems = {control: _NUMBERED.sub(r"\1", control) for control in vocabulary.controls}
    counts = Counter(stems.values())
    return sorted({stem if counts[stem] > 8 else control for control, stem in stems.items()})


class Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._stems = _control_stems(vocabulary)
        self.control_starts = "".join(sorted({stem[0] for stem in self._stems}))
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def source(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._lines])

    def define(self, body: str) -> str:
        """Equal bodies share one rule, which is compiled once."""
        if (name := self._names.get(body)) is None:
            name = self._names[body] = f"r{len(self._names)}"
            self.define_as(name, body)
        return name

    def define_as(self, name: str, body: str) -> None:
        self._lines.append(f"{name} ::= {body}")

    def text(self, without: Iterable[str] = ()) -> str:
        excluded = ", ".join(map(quote, sorted({*without, *self._stems})))
        return self.define(f"TagDispatch(excludes=({excluded}))" if excluded else "[^\\u0000]*")

    def run(self, characters: regex.Characters, fewest: int, most: int) -> str:
        """Counted characters, none of which can start a control string."""
        if most == 0:
            return '""'
        allowed, bounds = characters.without(self.control_starts), f"{{{fewest},{most}}}"
        # Past 128, xgrammar 0.2.9 gives wrong masks for a class that lists more than ASCII.
        if "\U0010ffff" in allowed:
            return f"[^{regex.source(allowed.negated())[1:]}{bounds}"
        if allowed.ranges[-1][1] < 128:
            return regex.source(allowed) + bounds
        return self.pattern(regex.Repeat(allowed, fewest, most))

    def harmless_start(self, characters: regex.Characters, markers: Iterable[str] = ()) -> str:
        """One of the characters, or two where the first could have started a control string."""
        stems = [*self._stems, *markers]
        starts = {stem[0] for stem in stems}
        options = [regex.source(characters.without(starts))]
        for start in sorted(starts - set(stems)):
            if start in characters:
                seconds = {stem[1] for stem in stems if stem[0] == start}
                options.append(
                    f"{quote(start)} {regex.source(characters.without(seconds | starts))}"
                )
        return either(options)

    def without_controls(self, tree: regex.Regex) -> regex.Regex:
        """Narrows the sets of characters that could spell a control string by themselves."""
        match tree:
            case regex.Characters() if self._can_spell(tree):
                return tree.without(self.control_starts)
            case regex.Repeat(regex.Characters() as item, fewest, None) if self._can_spell(item):
                options: list[regex.Regex] = [rest := item.without(self.control_starts)]
                for start in filter(item.__contains__, self.control_starts):
                    safe = rest.without(
                        stem[1] for stem in self._stems if stem[:-1].startswith(start)
                    )
                    if safe.ranges and start not in self._stems:
                        options.append(regex.joined(regex.literal(start), safe))
                return regex.Repeat(regex.Choice(tuple(options)), fewest, None)
            case regex.Repeat(item, fewest, most):
                return regex.Repeat(self.without_controls(item), fewest, most)
            case regex.Sequence(items) | regex.Choice(items):
                return type(tree)(tuple(map(self.without_controls, items)))
        return tree

    def _can_spell(self, characters: regex.Characters) -> bool:
        return any(start in characters for start in self.control_starts) and (
            any(all(c in characters for c in stem) for stem in self._stems)
            and bool(characters.without(self.control_starts).ranges)
        )

    def automaton(
        self, automaton: Automaton, write: Callable[[regex.Characters], str], end: str
    ) -> str:
        """A rule for each state."""
        prefix = f"a{len(self._lines)}_"
        for state, moves in enumerate(automaton.moves):
            options = [f"{write(letter)} {prefix}{target}" for target, letter in moves.items()]
            self.define_as(
                f"{prefix}{state}", " | ".join(options + [end] * (state in automaton.ends))
            )
        return f"{prefix}0"

    def pattern(self, tree: regex.Regex) -> str:
        """Always from a tree, which writes `{0,1}`: in xgrammar 0.2.9, `0(ab+)?` matches `0b`."""
        return self.define(f"Regex({quote(source)})") if (source := regex.source(tree)) else '""'
