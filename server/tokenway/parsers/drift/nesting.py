"""Moves arguments that are nested too deeply, or too little, to where the schema has them."""

from collections.abc import Set
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.parsers.places import Place

WRAPPERS = ("arguments", "parameters", "args", "params", "input", "kwargs", "tool_input")
UNNAMED = ""
"""The key of an argument that was written without one."""
_MOST_LAYERS = 3
_MOST_KEYS = 64
"""Of the arguments that are moved, and of the parameters that they are sought in."""


def refitted(members: Json, name: str, place: Place, given: Set[str]) -> Json | None:
    """The members so that they fit beside the keys already `given`, if there is one clear way."""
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
