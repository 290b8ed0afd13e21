"""Content that is neither plain text nor an image, as the parts of a message.

`field` is always the content's place in the request, such as `messages[2].content`.
"""

import json
from typing import Any

from tokenway.core import notes
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Document, Image, Json, Part

_BOOKKEEPING = {"cache_control", "signature", "caller"}
_IDS = {"id", "call_id", "tool_use_id"}
_UNSEEN = {
    **dict.fromkeys(("audio", "input_audio", "audio_url", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "input_video", "video_url"), "a video"),
}
_FILES = {"file", "input_file", "image", "input_image", "document", "resource", "media"}
_LONGEST_WORD = 2000
"""A longer string without a space is a file in base64, or something else that nobody reads."""


def unseen(kind: str, name: str | None, field: str, adjustments: Adjustments) -> str:
    """The note in place of audio, video, or a file that the request only names."""
    adjustments.add(field, f"`{field}` holds {kind}, which this model cannot be given.")
    return notes.left_out(kind, name, "It cannot be shown here.")


def image_part(url: str) -> Part:
    """LiteLLM's users send a PDF as an image."""
    return Document(url, None) if url[:20].lower() == "data:application/pdf" else Image(url)


def file_part(source: str | None, name: str | None, field: str, adjustments: Adjustments) -> Part:
    """`source` is a `data:` URL, bare base64 or an address; None for a file in another's store."""
    if not source or "://" in source[:16]:
        return unseen("a file", name or source, field, adjustments)
    if source[:11].lower() == "data:image/" and source[11:14].lower() != "svg":
        return Image(source)
    return Document(source if source[:5].lower() == "data:" else f"data:;base64,{source}", name)


def foreign_part(part: Json, field: str, adjustments: Adjustments) -> Part:
    """Content of a type or shape that the protocol lacks: an attachment, or else a tool's data.

    Agents pass on attachments as they got them, from MCP servers, frameworks and the other APIs.
    """
    kind, fields = part["type"], _flattened(part)
    name = _first_text(fields, "filename", "title", "uri")
    media_type = _first_text(fields, "media_type", "mediaType", "mime_type", "mimeType")
    data = _first_text(fields, "data", "base64", "blob") if media_type else None
    # Without data, a mere `video` is more likely a search result than an attachment.
    if kind in _UNSEEN and (data or kind not in ("audio", "video")):
        return unseen(_UNSEEN[kind], name, field, adjustments)
    if kind == "image_url" and (url := _first_text(fields, "image_url", "url")):
        return image_part(url)
    if kind == "resource" and (text := _first_text(fields, "text")):
        return notes.document(text, name)
    if kind == "document" and data and fields["type"] == "text":
        return notes.document(data, name)
    if kind in _FILES and (source := data or _first_text(fields, "file_data", "image_url")):
        is_bare = ":" not in source[:16]
        source = f"data:{media_type or ''};base64,{source}" if is_bare else source
        return file_part(source, name, field, adjustments)
    return _note(part, _BOOKKEEPING, field, adjustments)


def _flattened(part: Json) -> Json:
    inner = part.get("source") or part.get(part["type"])
    return part | inner if isinstance(inner, dict) else part


def _first_text(fields: Json, *names: str) -> str | None:
    return next((text for text in map(fields.get, names) if text and isinstance(text, str)), None)


def foreign_item(item: Json, field: str, adjustments: Adjustments) -> str:
    """A hosted tool's call or result, or an item of an unknown type, as a note with its text.

    It is not written as a call, since the model would learn to call a tool that it does not have.
    """
    return _note(item, _BOOKKEEPING | _IDS, field, adjustments)


def _note(item: Json, hidden: set[str], field: str, adjustments: Adjustments) -> str:
    adjustments.add(field, f"`{field}` holds an item that this model's format has no place for.")
    fields = _readable({key: value for key, value in item.items() if key != "type"}, hidden)
    body = f": {json.dumps(fields, ensure_ascii=False)}" if fields else ""
    return f"[{item.get('type') or 'item'}{body}]"


def _readable(value: Any, hidden: set[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _readable(item, hidden)
            for key, item in value.items()
            if not (item is None or key in hidden or key.startswith("encrypted_"))
        }
    if isinstance(value, list):
        return [_readable(item, hidden) for item in value]
    is_long = isinstance(value, str) and len(value) > _LONGEST_WORD
    return "(data left out)" if is_long and value.isascii() and " " not in value else value
