"""The subschemas that all apply to one value, read as if they were a single schema."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenway.core.conversation import Json
from tokenway.schemas.regex import LARGEST_COUNT


class Part(NamedTuple):
    schema: Any
    path: str
    """A JSON pointer."""
    chosen: frozenset[str] = frozenset()
    """Its unions of which one branch is already among the parts."""

    def child(self, *steps: str | int) -> "Part":
        schema, path = self.schema, self.path
        for step in steps:
            schema = schema[step]
            path += "/" + str(step)[:64].replace("~", "~0").replace("/", "~1")
        return Part(schema, path)


class Fault(Exception):
    def __init__(self, keyword: str, path: str, cause: str) -> None:
        shown = path if len(path) < 300 else f"{path[:150]}...{path[-100:]}"
        super().__init__(f"`{keyword}` at {shown}: {cause}")
        self.keyword = keyword


class Impossible(Fault):
    """No value fits. A union can do without such a branch."""


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300 and value == int(value)


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


_SHAPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(
        "minLength maxLength minItems maxItems minProperties maxProperties".split(),
        (_is_count, "a count"),
    ),
    **dict.fromkeys(("minimum", "maximum"), (_is(int, float), "a number")),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (_is(int, float, bool), "a number")),
    **dict.fromkeys(("pattern", "format"), (_is(str), "a string")),
    **dict.fromkeys("enum anyOf oneOf allOf prefixItems".split(), (_is(list), "a list")),
    **dict.fromkeys(("properties", "patternProperties"), (_is(dict), "an object")),
    "multipleOf": (lambda step: type(step) in (int, float) and 0 < step < 1e300, "above 0"),
    "required": (
        lambda names: isinstance(names, list) and all(map(_is(str), names)),
        "a list of names",
    ),
}


class Parts:
    def __init__(self, parts: list[Part], give_up: Callable[[Fault], None]) -> None:
        self.parts = parts
        self.path = parts[0].path
        self._give_up = give_up

    def give_up(self, keyword: str, part: Part, cause: str) -> None:
        """Raises, unless the keyword may go unenforced."""
        self._give_up(Fault(keyword, part.path, cause))

    def having(self, keyword: str) -> Iterator[Part]:
        """The parts that have the keyword, with a value of the right shape."""
        fits, shape = _SHAPES.get(keyword, (None, ""))
        for part in self.parts:
            if keyword in part.schema and keyword not in part.chosen:
                if fits is None or fits(part.schema[keyword]):
                    yield part
                else:
                    self.give_up(keyword, part, f"it must be {shape}")

    def values(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.having(keyword)]

    def mention(self, keywords: tuple[str, ...]) -> bool:
        return any(keyword in part.schema for part in self.parts for keyword in keywords)

    def counts(self, noun: str) -> Json:
        """The tightest `minLength` and `maxLength`, say, where they limit anything."""
        low, high = f"min{noun}", f"max{noun}"
        fewest, most = max(self.values(low), default=0), min(self.values(high), default=None)
        if most is not None and fewest > most:
            raise Impossible(low, self.path, f"it is above `{high}`")
        if fewest > LARGEST_COUNT:
            raise Impossible(low, self.path, "no reply can be so long")
        counts = {low: int(fewest)} if fewest else {}
        return counts if most is None else counts | {high: min(int(most), LARGEST_COUNT)}
