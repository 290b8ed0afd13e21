"""Which keys an object may have, and which subschemas apply to the value of each."""

from collections.abc import Callable

from tokenway.core.conversation import Json
from tokenway.grammars import patterns
from tokenway.grammars.budget import Budget
from tokenway.grammars.faults import Impossible
from tokenway.grammars.parts import Part, Parts

CONDITIONS = ("if", "dependentSchemas", "dependentRequired")
"""These can bring in keys that the rest of the schema does not declare."""
_ANY_KEY = {"type": "string"}


class Keys:
    """`plain` gives the plain form of some parts, with no reference at its top."""

    def __init__(self, parts: Parts, budget: Budget, plain: Callable[[list[Part]], Json]) -> None:
        self._parts = parts
        self._budget = budget
        self._plain = plain
        self._names = parts.children("propertyNames")
        self._patterns = [
            (part, pattern)
            for part in parts.having("patternProperties")
            for pattern in part.schema["patternProperties"]
        ]
        self._unevaluated = parts.children("unevaluatedProperties")
        # Branches that the grammar does not follow may evaluate more keys.
        self._is_unsure = parts.mention(CONDITIONS) or (
            bool(self._unevaluated) and parts.mention(("anyOf",))
        )

    def _fitting(self, *more: Json) -> Json | None:
        given = [Part(schema, self._parts.path) for schema in ({"type": ["string"]}, *more)]
        try:
            return self._plain([*self._names, *given])
        except Impossible:
            return None

    def listed(self) -> list[str]:
        """The keys, where there can only be some."""
        return (self._fitting() or {}).get("enum", []) if self._names else []

    def applying(self, name: str) -> list[Part]:
        """The schemas for the value of a key that is known."""
        if self._names and self._fitting({"const": name}) is None:
            return [Part(False, self._parts.path)]
        self._budget.spend(len(self._parts.parts) + len(self._patterns) // 8 + len(name) // 32)
        found = [each for part in self._parts.parts for each in self._applying(part, name)]
        return found or ([] if self._is_unsure else self._unevaluated)

    def _applying(self, part: Part, name: str) -> list[Part]:
        found = (
            [part.child("properties", name)] if name in part.schema.get("properties", ()) else []
        )
        for pattern in part.schema.get("patternProperties", ()):
            if (is_match := patterns.matches(pattern, name, self._budget)) is None:
                found.append(Part(True, part.path))
            elif is_match:
                found.append(part.child("patternProperties", pattern))
        if found or "additionalProperties" not in part.schema:
            return found
        return [part.child("additionalProperties")]

    def further(self, names: list[str], *, must_be_open: bool) -> list[list[Part]]:
        """For each kind of undeclared key, the schemas of its value. Empty if it takes none."""
        parts = self._parts
        if self._names and "enum" in (self._fitting() or {"enum": []}):
            return []
        others = parts.having("additionalProperties")
        plain = [part for part in others if "patternProperties" not in part.schema]
        always = [part.child("additionalProperties") for part in plain]
        kinds = [[*always, part.child("patternProperties", key)] for part, key in self._patterns]
        rest = parts.children("additionalProperties") or (
            [] if self._is_unsure else self._unevaluated
        )
        is_silent = bool(names or kinds) and not (rest or self._names or self._is_unsure)
        return kinds if is_silent and not must_be_open else [*kinds, rest]

    def further_key(self, names: list[str], *, is_by_pattern: bool) -> Json:
        """What an undeclared key is held to. A library would hold a declared one to it too."""
        demands = [{"pattern": self._patterns[0][1]}] if is_by_pattern else []
        if not (self._names or demands):
            return _ANY_KEY
        key = self._fitting(*demands) or {}
        if key.get("type") != "string" or (names and "pattern" not in key):
            return _ANY_KEY
        found = (patterns.matches(key["pattern"], name, self._budget) for name in names)
        return key if all(is_match is False for is_match in found) else _ANY_KEY

    @property
    def has_one_pattern(self) -> bool:
        return len(self._patterns) == 1
