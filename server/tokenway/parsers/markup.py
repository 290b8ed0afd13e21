"""The text of a declaration, as steps for a reader and as a grammar."""

import re
from collections.abc import Collection, Mapping

from tokenway.core.grammar import Grammar, Pattern, series
from tokenway.parsers.declarations import PLACEHOLDER
from tokenway.parsers.scanner import Malformed, Reading, Scanner

_BETWEEN_TAGS = re.compile(r"\s*\n\s*|(?<=[>})])\s*(?=<)|(?<=\])\s*(?=\[)")
_NAME_PREFIX = re.compile(r"(?<=>)[\w.:]+(?=\{name\})")
_NOT_IN_NAMES = ("{", "[", "(", "<", '"')
_MARKUP = re.compile(r'[<>{}"]')
_OPTIONAL = ("{id}", "{index}", "{type}")
_FREE = {"{id}": Pattern("[A-Za-z0-9_-]{1,40}"), "{index}": Pattern("[0-9]{1,4}")}


def tags(text: str) -> list[str]:
    """The parts of a text between which a model may put any whitespace."""
    return [tag for tag in _BETWEEN_TAGS.split(text.strip()) if tag]


def is_free_of_markup(text: str) -> bool:
    """False for a placeholder's text that ran on, because the tag after it was missing."""
    return text.strip().isprintable() and not _MARKUP.search(text)


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def fill(pattern: str, **values: Grammar) -> Grammar:
    """The grammar of a pattern. Ids and indexes are left to the model."""
    slots = {**_FREE, **{f"{{{name}}}": value for name, value in values.items()}}
    return series(*(slots.get(part, part) for part in PLACEHOLDER.split(pattern)))


class Markup:
    """A run of tags, and of placeholders for short texts."""

    def __init__(self, pattern: str, following: Collection[str] = ()) -> None:
        """`following` is what may come next, and so ends a placeholder that comes last."""
        prefix = _NAME_PREFIX.search(pattern)
        self._name_prefix = prefix[0] if prefix else ""
        parts = PLACEHOLDER.split(_NAME_PREFIX.sub("", pattern, count=1))
        self.steps = [step for part in parts for step in tags(part)]
        self._ends = {
            place: self._ends_of(place, following)
            for place, step in enumerate(self.steps)
            if PLACEHOLDER.fullmatch(step)
        }
        self.placeholders = {self.steps[place] for place in self._ends}
        self.first_tags = self.steps[: min(self._ends, default=len(self.steps))]
        """Those before any placeholder."""

    def _ends_of(self, place: int, following: Collection[str]) -> Mapping[str, int]:
        """The markers that end a placeholder, each with its step. Optional parts may be missing."""
        rest = self.steps[place + 1 :]
        if not rest:
            return dict.fromkeys(following, len(self.steps))
        if PLACEHOLDER.fullmatch(rest[0]):
            return dict.fromkeys(" \n", place + 1)
        is_optional = len(rest) > 1 and rest[1] in _OPTIONAL
        return {**(self._ends_of(place + 2, following) if is_optional else {}), rest[0]: place + 1}

    def read(
        self, scanner: Scanner, names: Collection[str] = (), *, after: str | None = None
    ) -> Reading[dict[str, str]]:
        """Returns the placeholders' texts. `after` is a tag that has been read already."""
        found: dict[str, str] = {}
        place = 0 if after is None else self.steps.index(after) + 1
        while place < len(self.steps):
            step = self.steps[place]
            if place not in self._ends:
                yield from scanner.expect(step)
                place += 1
                continue
            ends = self._ends[place]
            if " " in ends:
                yield from scanner.peek()
            if step == "{name}":
                text, end = yield from self._name(scanner, ends, names)
            else:
                text, end = yield from scanner.read_name(*ends)
                if step in _OPTIONAL and not is_free_of_markup(text):
                    raise Malformed
            scanner.rewind(-1)
            found.setdefault(step, text)
            place = ends[end]
        return found

    def _name(
        self, scanner: Scanner, ends: Collection[str], names: Collection[str]
    ) -> Reading[tuple[str, str]]:
        """A tool's name may hold anything. Any other is one word, in a tag that stays open."""
        text = ""
        while True:
            more, end = yield from scanner.read_name(*ends, *_NOT_IN_NAMES)
            text += more
            name = text.strip().removeprefix(self._name_prefix)
            if name in names or not any(known.startswith(name + end) for known in names):
                break
            text += end
        is_word = name.isprintable() and len(name.split()) == 1 and not name.endswith("/")
        if end not in ends or not (name in names or is_word):
            scanner.rewind(-1)
            raise Malformed
        return name, end
