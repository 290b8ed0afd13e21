"""One call's arguments on their way out, as the text of a JSON object that suits the schema."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any, Literal, Self

from pydantic_core import from_json

from tokenway.core.conversation import Json, Tool
from tokenway.grammars.lookup import TYPE_NAMES, alternatives, as_list, as_object, types_of
from tokenway.parsers.output import Output

Doubt = Literal["value_markup", "call_markup", "inner_quote", "unknown_escape"]
"""What was met in a value, and taken for a part of it."""

_KEY_IN_TEXT = re.compile(r"""(?<![\w.-])([\w.-]+)\\?["']?\s?[:=><]""")
_ESCAPE = re.compile(r"\\(.)")
_WINDOWS_PATH = re.compile(r'"(?:[A-Za-z]:|\.{1,2})\\')

WRAPPERS = ("arguments", "parameters", "args", "params", "input", "kwargs", "tool_input")
UNNAMED = ""
"""The key of an argument that was written without one."""
_MOST_LAYERS = 3
_MOST_KEYS = 64
"""Of the arguments that are moved, and of the parameters that they are sought in."""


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


class Arguments:
    """They stream while the schema declares their keys. The rest may have to move, so it is held.

    What was sent cannot be taken back, so a call that may have lost an argument is never closed.
    """

    def __init__(self, out: Output, name: str, place: Place) -> None:
        self.place = place
        self.declared = place.declared
        self.keys: set[str] = set()
        self.values = _ReadValues()
        self.ending: str | None = None
        """The closing brace, once it has been read. More arguments may yet come before it."""
        self.is_repaired = False
        self.is_broken = False
        self._out, self._name = out, name
        self._sent_keys: set[str] = set()
        self._held: list[str] | None = None
        self._is_blank = True
        self._repeats_a_key = False
        self._stray: list[str] = []

    def awaits(self, key: str | None) -> bool:
        return key in self.declared and key not in self.keys

    @property
    def has_required(self) -> bool:
        return self.place.required <= self.keys

    def start(
        self, key: str, *, lead: str = "", written: str = "", is_object: bool = False
    ) -> None:
        """`lead` and `written` are the model's own JSON before the key, and up to the value."""
        is_misplaced = key not in self.declared and (
            key in (*WRAPPERS, self._name) or len(self._sent_keys) < len(self.declared)
        )
        if is_object and (types := self.place.member(key).types):
            is_misplaced |= "object" not in types
        if self._held is None and ((is_misplaced and self._out.mends) or key == UNNAMED):
            self._held = []
        if key in self.keys:
            self._out.remark("tool_arguments")
            self._repeats_a_key = True
        self.ending = None
        if not self.keys:
            lead = "{" + lead
        elif "," not in lead:
            lead = ", "
        self._send(lead + (written or f"{encode_basestring(key)}: "))
        self.values.start(key)
        self.keys.add(key)
        if self._held is None and key in self.declared:
            self._sent_keys.add(key)

    def write(self, text: str) -> None:
        self.values.add(text)
        self._send(text)

    def _send(self, text: str) -> None:
        self._is_blank &= not text
        if self._held is None:
            self._out.arguments(text)
        else:
            self._held.append(text)

    def close(self, space: str = "") -> None:
        self.ending = space + "}"

    def add_stray(self, text: str) -> None:
        """Text from inside the call. It follows the call, whose arguments must come in one run."""
        self._stray.append(text)

    def end(self, *, is_whole: bool) -> None:
        stray = "".join(self._stray)
        self.is_broken |= not is_whole and self.ending is None
        ending = "{" * self._is_blank + self.ending if self.ending else ""
        text = "".join(self._held or ()) + ending
        if self._held and self.ending and not self._repeats_a_key:
            text = self._refitted(text)
        if self.ending and (self._has_lost_one(stray) or self._is_misread()):
            self._out.flag("tool_call")
            self.is_broken, text = True, text.removesuffix("}")
        self._out.arguments(text)
        if not self.is_broken:
            self._out.end_call()
        if stray:
            self._out.content(stray)

    def _refitted(self, text: str) -> str:
        spelled = self._out.vocabulary.from_symbols(text)
        is_all = spelled.startswith("{")
        try:
            whole = spelled if is_all else "{" + spelled.partition(",")[2]
            members = from_json(whole, allow_inf_nan=False)
            fitted = _refitted(members, self._name, self.place, self._sent_keys)
            if fitted is None or fitted == members:
                return text
            rest = json.dumps(fitted, ensure_ascii=False, allow_nan=False)[1:]
        except ValueError:
            return text
        self._out.flag("tool_arguments")
        self.keys = self.keys - members.keys() | fitted.keys()
        return ("{" if is_all else ", " * bool(fitted)) + rest

    def _has_lost_one(self, stray: str) -> bool:
        if UNNAMED in self.keys and self.is_repaired:
            return True
        keys = _keys_in(stray)
        if keys & {*self.declared, *WRAPPERS} or (keys and self.place.is_open):
            return True
        return (self.is_repaired or bool(stray)) and not self.has_required

    def _is_misread(self) -> bool:
        if self._repeats_a_key and self._out.mends and self.values.differ_for_a_key():
            return True
        missing = self.declared - self.keys
        return self._out.may_drift and self.values.are_misread(
            missing, is_repaired=self.is_repaired
        )


class _ReadValues:
    """Each argument's value as the JSON that was made of it.

    They tell whether a call would run with other arguments than the model meant.
    """

    def __init__(self) -> None:
        self.swallowed: set[str] = set()
        """The keys whose opening tags are inside a value, and not closed there."""
        self._values: list[tuple[str, list[str], set[Doubt]]] = []

    def start(self, key: str) -> None:
        self._values.append((key, [], set()))

    def add(self, text: str) -> None:
        if self._values:
            self._values[-1][1].append(text)

    def doubt(self, doubt: Doubt) -> None:
        if self._values:
            self._values[-1][2].add(doubt)

    @property
    def last(self) -> str:
        return "".join(self._values[-1][1])

    def differ_for_a_key(self) -> bool:
        """A client would use only one of the two."""
        values = {(key, "".join(pieces)) for key, pieces, _ in self._values}
        return len(values) > len({key for key, _ in values})

    def are_misread(self, missing: Set[str], *, is_repaired: bool) -> bool:
        """`missing` has the declared keys that the call lacks."""
        if self.swallowed - {key for key, _, _ in self._values}:
            return True
        for _, pieces, doubts in self._values:
            value, may_run_on = "".join(pieces) if doubts else "", "inner_quote" in doubts
            if (
                "value_markup" in doubts
                or ("call_markup" in doubts and (is_repaired or may_run_on))
                or (may_run_on and not missing.isdisjoint(_keys_in(value)))
                or ("unknown_escape" in doubts and _mixes_escapes(value))
            ):
                return True
        return False


def _keys_in(text: str) -> set[str]:
    """The words that stand as a key does, in any format."""
    return set(_KEY_IN_TEXT.findall(text))


def _mixes_escapes(value: str) -> bool:
    r"""Beside a backslash that stands for itself, `\frac` or `C:\new` has one that does too."""
    letters = "bfnrt" if _WINDOWS_PATH.search(value) else "bf"
    return not set(letters).isdisjoint(_ESCAPE.findall(value))


def _refitted(members: Json, name: str, place: Place, given: Set[str]) -> Json | None:
    """Moves arguments that are nested too deeply, or too little, to where the schema has them.

    None unless there is one clear way for them to fit beside the keys already `given`.
    """
    declared = place.declared
    if place.is_open and UNNAMED not in members and place.required <= given | members.keys():
        return None
    for _ in range(_MOST_LAYERS):
        if _fits(members, place, given) or len(members) > _MOST_KEYS:
            break
        if members.get("name") == name and "name" not in declared:  # A whole call within a call.
            members = {key: value for key, value in members.items() if key != "name"}
        moved = _lifted(members, name, place)
        moved = _lowered(members, place, given) if moved is None else moved
        if moved is None:
            return None
        members = moved
    return members if _fits(members, place, given) else None


def _takes(place: Place, value: Any) -> bool:
    kind, types = TYPE_NAMES[type(value)], place.types
    return not types or kind in types or (kind == "integer" and "number" in types)


def _is_misplaced(key: str, value: Any, place: Place) -> bool:
    is_object = isinstance(value, dict)
    return key not in place.declared or (is_object and not _takes(place.member(key), value))


def _fits(members: Json, place: Place, given: Set[str]) -> bool:
    if not given.isdisjoint(members) or not place.required <= given | members.keys():
        return False
    if place.is_open and not place.declared:
        return UNNAMED not in members
    return not any(_is_misplaced(key, value, place) for key, value in members.items())


def _lifted(members: Json, name: str, place: Place) -> Json | None:
    """Without the one object that stands around arguments."""
    for key, value in members.items():
        if not _is_misplaced(key, value, place):
            continue
        if isinstance(value, str):
            with suppress(ValueError):
                value = from_json(value, allow_inf_nan=False)
        if not isinstance(value, dict):
            continue
        rest = {other: kept for other, kept in members.items() if other != key}
        is_wrapper = key in (*WRAPPERS, UNNAMED, name) or bool(value.keys() & place.declared)
        if is_wrapper and rest.keys().isdisjoint(value):
            return rest | value
    return None


def _lowered(members: Json, place: Place, given: Set[str]) -> Json | None:
    """With each undeclared member inside the one parameter that declares it."""
    declared = place.declared
    fitted = {key: value for key, value in members.items() if key in declared}
    free = {key: place.member(key) for key in declared - given - fitted.keys()}
    if len(free) > _MOST_KEYS:
        return None
    lists = {key for key, parameter in free.items() if parameter.types == {"array"}}
    inner = {key: (p.element(0) if key in lists else p).declared for key, p in free.items()}
    for key in (key for key in members if key not in declared):
        value, (parent, _, child) = members[key], key.partition(".")
        if key in (*WRAPPERS, UNNAMED) and len(members) == 1 and not given:
            only = place.required if len(declared) > 1 else declared
            if len(only) == 1 and _takes(place.member(*only), value):
                return dict.fromkeys(only, value)
        homes = [(home, key) for home, keys in inner.items() if key in keys]
        homes += [(parent, child)] * (child in inner.get(parent, ()))
        if len(homes) != 1:
            return None
        home, child = homes[0]
        fitted.setdefault(home, {})[child] = value
    return {key: [value] if key in lists else value for key, value in fitted.items()}
