"""The subschemas that all apply to one value, read as if they were a single schema."""

from collections.abc import Collection
from typing import Any, NamedTuple

from tokenway.core.conversation import Json
from tokenway.grammars.faults import Impossible, below
from tokenway.grammars.regex import LARGEST_COUNT


class Part(NamedTuple):
    schema: Any
    path: str
    """A JSON pointer."""
    chosen: frozenset[str] = frozenset()
    """Its unions of which one branch is already among the parts."""

    def child(self, *steps: str | int) -> "Part":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        return Part(schema, below(self.path, *steps))


class Parts:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.path = parts[0].path

    def having(self, keyword: str) -> list[Part]:
        return [p for p in self.parts if keyword in p.schema and keyword not in p.chosen]

    def values(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.having(keyword)]

    def children(self, keyword: str) -> list[Part]:
        return [part.child(keyword) for part in self.having(keyword)]

    def mention(self, keywords: Collection[str]) -> bool:
        return any(keyword in part.schema for part in self.parts for keyword in keywords)

    def counts(self, noun: str) -> Json:
        """The tightest `minLength` and `maxLength`, say, where they limit anything."""
        low, high = f"min{noun}", f"max{noun}"
        fewest, most = max(self.values(low), default=0), min(self.values(high), default=None)
        if most is not None and fewest > most:
            raise Impossible(low, self.path, f"it is above `{high}`")
        if fewest > LARGEST_COUNT:
            raise Impossible(low, self.path, "no reply can be so long")
        counts = {low: fewest} if fewest else {}
        return counts if most is None or most > LARGEST_COUNT else counts | {high: most}
