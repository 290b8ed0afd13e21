"""Content that is neither plain text nor an image, as the parts of a message.

`field` is always the content's place in the request, such as `messages[2].content`.
"""

import json
from typing import Any

from tokenway.core import notes
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Document, Image, Json, Part

_BOOKKEEPING = {"id", "call_id", "tool_use_id", "cache_control", "signature", "caller"}
_LONGEST_WORD = 2000
"""A longer string without a space is a file in base64, or something else that nobody reads."""


def unseen(kind: str, name: str | None, field: str, adjustments: Adjustments) -> str:
    """The note in place of audio, video, or a file that the request only names."""
    adjustments.add(field, f"`{field}` holds {kind}, which this model cannot be given.")
    return notes.left_out(kind, name, "It cannot be shown here.")


def file_part(source: str | None, name: str | None, field: str, adjustments: Adjustments) -> Part:
    """`source` is a `data:` URL, bare base64 or an address; None for a file in another's store."""
    if not source or "://" in source[:16]:
        return unseen("a file", name or source, field, adjustments)
    if source[:11].lower() == "data:image/" and source[11:14].lower() != "svg":
        return Image(source)
    return Document(source if source[:5].lower() == "data:" else f"data:;base64,{source}", name)


def foreign_item(item: Json, field: str, adjustments: Adjustments) -> str:
    """A hosted tool's call or result, or an item of an unknown type, as a note with its text.

    It is not written as a call, since the model would learn to call a tool that it does not have.
    """
    adjustments.add(field, f"`{field}` holds an item that this model's format has no place for.")
    fields = _readable({key: value for key, value in item.items() if key != "type"})
    body = f": {json.dumps(fields, ensure_ascii=False)}" if fields else ""
    return f"[{item.get('type') or 'item'}{body}]"


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _readable(item)
            for key, item in value.items()
            if not (item is None or key in _BOOKKEEPING or key.startswith("encrypted_"))
        }
    if isinstance(value, list):
        return list(map(_readable, value))
    is_long = isinstance(value, str) and len(value) > _LONGEST_WORD
    return "(data left out)" if is_long and value.isascii() and " " not in value else value
