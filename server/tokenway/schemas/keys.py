"""What `propertyNames` and `patternProperties` say about an object's keys."""

from collections.abc import Callable

from tokenway.core.conversation import Json
from tokenway.schemas import regex, regex_syntax, strings
from tokenway.schemas.budget import Budget
from tokenway.schemas.parts import Impossible, Part, Parts

_STRING = {"type": "string"}


class Keys:
    """`plain` gives the plain form of some parts, with no reference at its top."""

    def __init__(self, parts: Parts, budget: Budget, plain: Callable[[list[Part]], Json]) -> None:
        self._parts = parts
        self._budget = budget
        self._plain = plain
        self._names = [part.child("propertyNames") for part in parts.having("propertyNames")]
        self._patterns: list[tuple[Part, str, Callable[[str], bool]]] = []
        self._unread: set[int] = set()
        for part in parts.having("patternProperties"):
            for pattern in part.schema["patternProperties"]:
                try:
                    budget.check_pattern(pattern)
                    test = strings.matches(regex_syntax.parse(pattern), budget)
                    self._patterns.append((part, pattern, test))
                except regex.UnsupportedPattern as error:
                    parts.give_up("patternProperties", part, str(error))
                    self._unread.add(id(part))

    @property
    def has_patterns(self) -> bool:
        return bool(self._patterns or self._unread)

    def _fitting(self, *more: Json) -> Json | None:
        given = [Part(schema, self._parts.path) for schema in (_STRING, *more)]
        try:
            return self._plain([*self._names, *given])
        except Impossible:
            return None

    def listed(self) -> list[str]:
        """The keys, where there can only be some."""
        return (self._fitting() or {}).get("enum", []) if self._names else []

    def allows(self, name: str) -> bool:
        return not self._names or self._fitting({"const": name}) is not None

    def applying(self, part: Part, name: str) -> list[Part]:
        """The part's schemas for the value of a key that is known."""
        self._budget.spend(len(self._patterns) // 8)
        found = [part.child("properties", name)] if name in _declared(part) else []
        for owner, pattern, test in self._patterns:
            if owner is part and test(name):
                found.append(part.child("patternProperties", pattern))
        return found or self._others(part)

    def _others(self, part: Part) -> list[Part]:
        keywords = () if id(part) in self._unread else _OTHERS
        return [part.child(keyword) for keyword in keywords if keyword in part.schema][:1]

    def further(self, names: list[str]) -> tuple[Json | None, list[Part]]:
        """For undeclared keys: their plain form (None if there are none), and their values'."""
        parts, demands = self._parts, []
        values = [found for part in parts.parts for found in self._others(part)]
        if self._patterns:
            owner, pattern, _ = self._patterns[0]
            rest = [v for part in parts.parts if part is not owner for v in self._others(part)]
            is_alone = all(part.schema is False for part in self._others(owner))
            if len(self._patterns) == 1 and is_alone:
                demands = [{"pattern": pattern}]
                values = [*rest, owner.child("patternProperties", pattern)]
            else:
                parts.give_up("patternProperties", owner, "a grammar holds to one kind of key")
                values = []
        if not self._names and not demands:
            return _STRING, values
        keys = self._fitting(*demands)
        if keys is None or "enum" in keys:
            return None, values
        is_simple = "anyOf" not in keys and not ("pattern" in keys and len(keys) > 2)
        if keys == _STRING or (is_simple and not self._could_repeat(keys, names)):
            return keys, values
        keyword = "patternProperties" if demands else "propertyNames"
        parts.give_up(keyword, next(parts.having(keyword)), "no grammar can hold to it here")
        return _STRING, values

    def _could_repeat(self, keys: Json, names: list[str]) -> bool:
        if not names or "pattern" not in keys:
            return bool(names)
        return any(map(strings.matches(regex_syntax.parse(keys["pattern"]), self._budget), names))


_OTHERS = ("additionalProperties", "unevaluatedProperties")


def _declared(part: Part) -> Json:
    properties = part.schema.get("properties")
    return properties if isinstance(properties, dict) else {}
