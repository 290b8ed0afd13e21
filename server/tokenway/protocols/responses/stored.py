"""A response as the parts of a record, and records as the items of a history.

A record holds only its own turn. A chain's earlier turns, and the items that an input refers to,
stay where they are.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.long_json import dumps
from tokenway.protocols.responses.ids import Place
from tokenway.protocols.responses.items import Item, is_thought_by_id, type_of_untyped
from tokenway.protocols.responses.request import Recalled

INPUT, OUTPUT, FIELDS = "input", "output", "fields"
"""Apart, since a later turn needs no tools and instructions, and a reference only one side."""
_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Item])

Parts = Mapping[str, bytes]


class Placed(NamedTuple):
    place: Place
    item: Json


def to_parts(response: Json, input: bytes) -> Parts:
    fields = dumps(response | {"output": []})
    return {INPUT: input, OUTPUT: dumps(response["output"]), FIELDS: fields}


def to_response(parts: Parts) -> Json:
    return dict(from_json(parts[FIELDS]), output=from_json(parts[OUTPUT]))


def type_of(item: Json) -> str:
    return str(item.get("type") or type_of_untyped(item))


def referenced_id(item: Json) -> str | None:
    refers = type_of(item) == "item_reference" or is_thought_by_id(item)
    return str(item.get("id")) if refers else None


class ItemReader:
    """Parses records for one request, until they hold more values than a body may."""

    def __init__(self, limits: Limits) -> None:
        self._values, self._containers = limits.max_json_values, limits.max_json_fields

    def read(self, token: str, parts: Parts) -> list[Placed] | None:
        """None once earlier records have used up the room."""
        if min(self._values, self._containers) < 0:
            return None
        items = []
        for name in filter(parts.__contains__, (INPUT, OUTPUT)):
            data = parts[name]
            self._values -= data.count(b",")
            self._containers -= data.count(b"{") + data.count(b"[")
            for position, item in enumerate(from_json(data, cache_strings="keys")):
                items.append(Placed(Place(token, position, name == INPUT), item))
        return items


def check_references(items: Iterable[Json], found: Mapping[str, Json], limits: Limits) -> None:
    """A few bytes of a request can refer to a large item, and can do so many times."""
    sizes = {id: len(dumps(item)) for id, item in found.items()}
    total = sum(sizes.get(referenced_id(item) or "", 0) for item in items)
    check_limit(total, limits, "max_body_bytes", "input")


def recalled(earlier: Sequence[Placed], found: Mapping[str, Json], *, is_cut: bool) -> Recalled:
    referenced = dict(zip(found, _ITEMS.validate_python(list(found.values())), strict=True))
    return Recalled(_ITEMS.validate_python([each.item for each in earlier]), is_cut, referenced)
