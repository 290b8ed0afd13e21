"""The pages of `GET /v1/responses/{id}/input_items`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound
from tokenway.protocols.fields import Body
from tokenway.protocols.responses.stored import Placed, referenced_id, type_of
from tokenway.protocols.responses.thoughts import pack

_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": []},
    "input_image": {"image_url": None, "detail": "auto"},
}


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
            id = place.item_id("msg" if type_of(item) == "message" else "item")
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
    kind = type_of(item)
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
