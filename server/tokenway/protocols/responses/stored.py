"""A response as the parts of a record, and records as a history or as pages of its items.

A record holds only its own turn. A chain's earlier turns, and the items that an input refers to,
stay where they are.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.fields import Body
from tokenway.protocols.long_json import dumps
from tokenway.protocols.responses.ids import Place, pack
from tokenway.protocols.responses.items import Item, is_thought_by_id, type_of_untyped
from tokenway.protocols.responses.request import Recalled

INPUT, OUTPUT, FIELDS = "input", "output", "fields"
"""Apart, since a later turn needs no tools and instructions, and a reference only one side."""
_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Item])
_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": []},
    "input_image": {"image_url": None, "detail": "auto"},
}

Parts = Mapping[str, bytes]


class Placed(NamedTuple):
    place: Place
    item: Json


def to_parts(response: Json, input: bytes) -> Parts:
    fields = dumps(response | {"output": []})
    return {INPUT: input, OUTPUT: dumps(response["output"]), FIELDS: fields}


def to_response(parts: Parts) -> Json:
    return dict(from_json(parts[FIELDS]), output=from_json(parts[OUTPUT]))


def _type_of(item: Json) -> str:
    return str(item.get("type") or type_of_untyped(item))


def referenced_id(item: Json) -> str | None:
    refers = _type_of(item) == "item_reference" or is_thought_by_id(item)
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
    return Recalled([each.item for each in earlier], is_cut, referenced)


class Retrieval(Body):
    unsupported = {"stream": ("false", "False"), "starting_after": ()}
    advice = dict.fromkeys(unsupported, "A stored response has ended, so it has no stream.")

    include: list[str] = []

    def shown(self, item: Json) -> Json:
        if "reasoning.encrypted_content" not in self.include or item.get("type") != "reasoning":
            return item
        match item.get("content"):
            case [{"text": str(text)}] if not item.get("encrypted_content"):
                return item | {"encrypted_content": pack(text)}
        return item


class Page(Retrieval):
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


def page_of(items: Sequence[Placed], found: Mapping[str, Json], page: Page) -> Json:
    """`found` has the items that references name."""
    by_id: dict[str, Json] = {}
    for place, sent in items:
        item = found.get(referenced_id(sent) or "", sent)
        id = sent.get("id")
        if not id or not isinstance(id, str) or id in by_id:  # Paging needs distinct ids.
            id = place.item_id("msg" if _type_of(item) == "message" else "item")
        by_id.setdefault(id, item)
    ids = list(by_id if page.order == "asc" else reversed(by_id))
    if page.after is not None and page.after not in by_id:
        raise NotFound("No input item of this response has the id in `after`.", "after")
    start = 0 if page.after is None else ids.index(page.after) + 1
    shown = ids[start : start + page.limit]
    return {
        "object": "list",
        "data": [page.shown(_in_full(by_id[id]) | {"id": id}) for id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": start + page.limit < len(ids),
    }


def _in_full(item: Json) -> Json:
    """With the fields that a request may leave out, and a reply must have."""
    kind = _type_of(item)
    item = item | {"type": kind, "status": item.get("status") or "completed"}
    if kind != "message":
        return item
    role, content = item.get("role") or "user", item.get("content") or []
    if isinstance(content, str):
        content = [
            {"type": "output_text" if role == "assistant" else "input_text", "text": content}
        ]
    parts = list(map(_part_in_full, content)) if isinstance(content, list) else content
    return item | {"role": role, "content": parts}


def _part_in_full(part: Any) -> Any:
    return _DEFAULTS.get(str(part.get("type")), {}) | part if isinstance(part, dict) else part
