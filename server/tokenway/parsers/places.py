"""What a tool's schema says of one value in its arguments."""

from dataclasses import dataclass
from typing import Any, Self

from tokenway.core.conversation import Json, Tool
from tokenway.grammars.lookup import alternatives, as_list, as_object, types_of


@dataclass(frozen=True, slots=True)
class Place:
    """A value's place in a tool's parameters, as the client wrote them."""

    schema: Any
    root: Json

    @classmethod
    def of(cls, tool: Tool | None) -> Self:
        root = (tool.parameters if tool else None) or {}
        return cls(root, root)

    @property
    def types(self) -> set[str]:
        return types_of(self.schema, self.root)

    @property
    def _objects(self) -> list[Json]:
        return alternatives(self.schema, self.root, "properties")

    @property
    def declared(self) -> set[str]:
        return {key for schema in self._objects for key in as_object(schema.get("properties"))}

    @property
    def required(self) -> set[str]:
        """Of a union, the keys that every branch requires."""
        branches = [
            {key for key in as_list(schema.get("required")) if isinstance(key, str)}
            for schema in self._objects
            if "properties" in schema
        ]
        return set.intersection(*branches) if branches else set()

    @property
    def is_open(self) -> bool:
        """Whether it invites keys that it does not declare, rather than just not forbid them."""
        return all("properties" not in schema for schema in self._objects) or any(
            schema.get("additionalProperties", False) is not False or "patternProperties" in schema
            for schema in self._objects
        )

    def allows_text(self, text: str) -> bool:
        """As far as types, `enum` and `const` tell."""
        for schema in alternatives(self.schema, self.root, "type"):
            listed = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
            types = types_of(schema, self.root)
            if (not types or "string" in types) and (not listed or text in listed):
                return True
        return False

    def member(self, key: str) -> "Place":
        objects = self._objects
        declared = [as_object(schema.get("properties")).get(key) for schema in objects]
        further = [schema.get("additionalProperties") for schema in objects]
        return Place({"anyOf": declared if any(declared) else further}, self.root)

    def element(self, index: int) -> "Place":
        found = []
        for schema in alternatives(self.schema, self.root, "items"):
            first = as_list(schema.get("prefixItems")) or as_list(schema.get("items"))
            found.append(first[index] if index < len(first) else schema.get("items"))
        return Place({"anyOf": found}, self.root)
