"""A model's output format as data: the text that it writes, with placeholders for what varies.

Readers take any whitespace between two tags. Grammars demand the text as it stands.
"""

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

PLACEHOLDER = re.compile(
    r"(\{(?:calls|name|id|index|arguments|key|type|value|reasoning|content)\})"
)
_TOUCHING = re.compile(r"(?:\{(?:name|id|index|key|type)\}){2}")
Shape = Literal["json-object", "json-array", "name-then-json", "tagged", "literal", "nested-tags"]
TypeName = Literal["string", "number", "boolean", "null", "array", "object", "other"]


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
    """One way to write calls. docs/extending.md describes each field."""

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
