"""Content that is neither plain text nor an image, as the parts of a message.

`field` is always the content's place in the request, such as `messages[2].content`.
"""

import json
from typing import Any

from tokenway.core.adjustments import Adjustments, document_note, left_out_note
from tokenway.core.conversation import Document, Gap, Image, Json, Part
from tokenway.core.data_urls import as_data_url, is_data_url, media_type_of

_BOOKKEEPING = {"cache_control", "signature", "caller"}
_IDS = {"id", "call_id", "tool_use_id"}
_UNSEEN = {
    **dict.fromkeys(("audio", "input_audio", "audio_url", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "input_video", "video_url"), "a video"),
}
_FILES = {"file", "input_file", "image", "input_image", "document", "resource", "media"}
_FILES |= {"inline_data", "inlineData"}
_MEDIA = {"image", "audio", "video", "file", "document", "pdf", "upload", "media", "screenshot"}
"""With one of these words in its type, a part's fields at best point to its content."""
_SEND_BYTES = "Send its bytes in a data: URL, in this protocol's own part for an image or a file."
_LONGEST_WORD = 2000
"""A longer string without a space is a file in base64, or something else that nobody reads."""
_DATA_LEFT_OUT = "(data left out)"


def unseen(kind: str, name: str | None, field: str) -> Gap:
    """For audio or video."""
    cause = f"`{field}` holds {kind}, which this model cannot be given."
    note = left_out_note(kind, name, "It cannot be shown here.")
    return Gap(field, "media", cause, "Send a transcript or a description as text.", note)


def only_named(kind: str, name: str | None, field: str) -> Gap:
    """For a file or an image at an address, or in another's store."""
    cause = f"`{field}` only names {kind}, and this server cannot get it."
    note = left_out_note(kind, name, "It cannot be shown here.")
    return Gap(field, "attachment", cause, _SEND_BYTES, note)


def no_content(field: str, note: str | None = None) -> Gap:
    cause = f"`{field}` is missing its text."
    return Gap(field, "message", cause, "Send that as the message's `content`.", note)


def image_part(url: str, field: str) -> Part:
    """LiteLLM's users send a PDF as an image."""
    is_pdf = media_type_of(url) == "application/pdf"
    return Document(url, None, field) if is_pdf else Image(url, place=field)


def file_part(source: str | None, name: str | None, field: str) -> Part:
    """`source` is a `data:` URL, bare base64 or an address; None for a file in another's store."""
    if not source or ("://" in source[:16] and not is_data_url(source)):
        return only_named("a file", name or source, field)
    media_type = media_type_of(source)
    if media_type.startswith("image/") and not media_type.startswith("image/svg"):
        return Image(source, place=field)
    return Document(as_data_url(source), name, field)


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
        return unseen(_UNSEEN[kind], name, field)
    if kind == "image_url" and (url := _first_text(fields, "image_url", "url")):
        return image_part(url, field)
    if kind == "resource" and (text := _first_text(fields, "text")):
        return document_note(text, name)
    if kind == "document" and data and fields["type"] == "text":
        return document_note(data, name)
    if kind in _FILES and (source := data or _first_text(fields, "file_data", "image_url")):
        is_bare = ":" not in source[:16]
        return file_part(as_data_url(source, media_type) if is_bare else source, name, field)
    note = _note(part, _BOOKKEEPING)
    if _MEDIA.intersection(kind.replace("-", "_").split("_")) or _DATA_LEFT_OUT in note:
        cause = f"`{field}` holds an attachment in a form that cannot be read."
        return Gap(field, "attachment", cause, _SEND_BYTES, note)
    _report_foreign(field, adjustments)
    return note


def _flattened(part: Json) -> Json:
    inner = part.get("source") or part.get(part["type"])
    return part | inner if isinstance(inner, dict) else part


def _first_text(fields: Json, *names: str) -> str | None:
    return next((text for text in map(fields.get, names) if text and isinstance(text, str)), None)


def foreign_item(item: Json, field: str, adjustments: Adjustments) -> str:
    """A hosted tool's call or result, or an item of an unknown type, as a note with its text.

    It is not written as a call, since the model would learn to call a tool that it does not have.
    """
    _report_foreign(field, adjustments)
    return _note(item, _BOOKKEEPING | _IDS)


def _report_foreign(field: str, adjustments: Adjustments) -> None:
    cause = f"`{field}` holds an item that this model's format has no place for."
    adjustments.add(field, cause, is_counted=True)


def _note(item: Json, hidden: set[str]) -> str:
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
    return _DATA_LEFT_OUT if is_long and value.isascii() and " " not in value else value
