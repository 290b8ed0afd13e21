"""A model's output format as data: the text that it writes, with placeholders for what varies.

Readers take any whitespace between two tags. Grammars demand the text as it stands.
"""

import re
from collections.abc import Collection, Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenway.core.grammar import Grammar, Pattern, series
from tokenway.parsers.scanner import Malformed, Reading, Scanner

PLACEHOLDER = re.compile(
    r"(\{(?:calls|name|id|index|arguments|key|type|value|reasoning|content)\})"
)
_TOUCHING = re.compile(r"(?:\{(?:name|id|index|key|type)\}){2}")
Shape = Literal["json-object", "json-array", "name-then-json", "tagged", "literal", "nested-tags"]
TypeName = Literal["string", "number", "boolean", "null", "array", "object", "other"]

_BETWEEN_TAGS = re.compile(r"\s*\n\s*|(?<=[>})])\s*(?=<)|(?<=\])\s*(?=\[)")
_NAME_PREFIX = re.compile(r"(?<=>)[\w.:]+(?=\{name\})")
_NOT_IN_NAMES = ("{", "[", "(", "<", '"')
_MARKUP = re.compile(r'[<>{}"]')
_OPTIONAL = ("{id}", "{index}", "{type}")
_FREE = {"{id}": Pattern("[A-Za-z0-9_-]{1,40}"), "{index}": Pattern("[0-9]{1,4}")}


class _Declaration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_max_length=1000)

    def but(self, **changes: object) -> Self:
        """A copy with other values, which are checked as usual."""
        return self.model_validate(self.model_dump() | changes)

    def _check(self, field: str, *needed: str, optional: tuple[str, ...] = ()) -> None:
        """The last of the needed placeholders is the body, which stands only once."""
        pattern: str = getattr(self, field)
        for word in re.findall(r"\{\w+\}", pattern):
            if word not in (*needed, *optional):
                allowed = ", ".join((*needed, *optional)) or "no placeholder"
                raise ValueError(f"`{field}` cannot hold {word}; it takes {allowed}")
        if touching := _TOUCHING.search(pattern):
            raise ValueError(f"`{field}` needs text between the two parts of {touching[0]}")
        if not needed:
            return
        before, *rests = pattern.split(needed[-1])
        if len(rests) != 1:
            raise ValueError(f"`{field}` must hold {needed[-1]} once")
        for word in needed[:-1]:
            if word not in before:
                raise ValueError(f"`{field}` must hold {word} before {needed[-1]}")


class CallFormat(_Declaration):
    """One way to write calls. docs/reference/models.md describes each field."""

    shape: Shape
    lead: str = Field(default="", pattern=r"^\s*$")
    """Whitespace between an answer and its calls."""
    block: str = "{calls}"
    call: str
    separator: str = ""
    argument: str = ""
    argument_separator: str = ""
    values: Literal["raw", "python", "json"] = "raw"
    """Between tags: bare strings beside JSON, bare strings beside Python, or JSON throughout."""
    types: dict[TypeName, str] = {}
    """What stands at `{type}`. Without it, the tool's schema gives a value its type."""
    string: str = ""
    """What is written around a string: always in a literal, and at will between tags."""
    item: str = "item"
    """The key of a list's elements among nested tags."""
    escapes: dict[str, str] = {}
    """How characters of a key are written."""
    sorts_keys: bool = False
    parallel: bool = True
    """False if a turn can hold only one call."""
    use: Literal["write", "accept", "report"] = "write"
    """A grammar demands only what is to `write`. What is to `report` counts as malformed."""
    hint: str | None = None
    """Text by which a prompt asks for this format, for templates that cannot show a past call."""

    @model_validator(mode="after")
    def _check_patterns(self) -> Self:
        self._check("block", "{calls}")
        if self.shape in ("json-object", "json-array"):  # An object's keys come in any order.
            self._check("call", "{arguments}", optional=("{name}", "{id}", "{index}"))
        elif (self.shape, self.call) != ("name-then-json", "{arguments}"):  # A header has the name.
            self._check("call", "{name}", "{arguments}", optional=("{id}", "{index}"))
        self._check("separator")
        self._check("argument_separator")
        if self.string:
            self._check("string", "{value}")
            if not all(self.string.split("{value}")):
                raise ValueError("`string` needs text on both sides of {value}")
        if self.shape in ("json-object", "json-array", "name-then-json"):
            if self.argument:
                raise ValueError(f"the shape {self.shape} has JSON arguments, and no `argument`")
            return self
        self._check("argument", "{key}", "{value}", optional=("{type}",) * (self.shape == "tagged"))
        if ("{type}" in self.argument) != ("string" in self.types):
            raise ValueError("{type} in `argument` and a `string` in `types` go together")
        if not PLACEHOLDER.split(self.call.partition("{arguments}")[2])[0].strip():
            raise ValueError("`call` needs text after {arguments}, which ends them")
        opening, *_, closing = PLACEHOLDER.split(self.argument)
        if self.shape != "literal" and not (opening.strip() and closing.strip()):
            raise ValueError("`argument` must start and end with a tag")
        if not PLACEHOLDER.split(self.argument.partition("{key}")[2])[0].strip():
            raise ValueError("`argument` needs text after {key}, which ends it")
        return self


class ReasoningFormat(_Declaration):
    """How a turn holds its thought and its answer. With a `separator`, it is a run of messages."""

    thought: str = ""
    answer: str = "{content}"
    commentary: str = ""
    """A message to the user before or between calls. Its text is content, as the answer's is."""
    call: str = ""
    """A message that holds a call."""
    separator: str = ""
    """Between two messages."""
    ending: str = ""
    """After all else, and before the stop token."""
    keeps_newlines: bool = False
    """Whether line breaks at the ends of the thought and the answer are part of them."""
    hint: str | None = None
    """For templates that cannot show a past thought: the tags count as a sign of this format
    where the model also has this text. If it is empty they always do, and if None never."""

    @model_validator(mode="after")
    def _check_patterns(self) -> Self:
        self._check("answer", "{content}")
        self._check("separator")
        self._check("ending")
        if self.thought:
            self._check("thought", "{reasoning}")
        if self.commentary:
            self._check("commentary", "{content}")
        if self.call:
            self._check("call", "{calls}", optional=("{name}",))
        if not self.separator:
            if self.call or self.commentary:
                field = "call" if self.call else "commentary"
                raise ValueError(f"`{field}` is a kind of message, so it needs a `separator`")
            if self.thought and not self.thought.partition("{reasoning}")[2].strip():
                raise ValueError("`thought` needs a tag after {reasoning}, which ends it")
            return self
        if not (self.thought and self.separator.strip()):
            raise ValueError("messages need a `thought`, and a `separator` that is not blank")
        for message in filter(None, (self.thought, self.answer, self.commentary, self.call)):
            *_, header, _, rest = PLACEHOLDER.split(message)
            if rest or not header.strip():
                raise ValueError("a message is a header that ends in a tag, and then its body")
        return self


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
