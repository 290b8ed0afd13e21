"""The parts of a turn's content, in any protocol's spelling, as the parts of a message.

`field` is always the content's place in the request, such as `messages[2].content`.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenway.core.adjustments import Adjustments, document_note, left_out_note
from tokenway.core.conversation import Document, Gap, Image, Json, Part
from tokenway.core.data_urls import as_data_url, is_data_url, media_type_of
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Foreign, Text, by_type

_ATTACHED = {"image_url", "input_audio", "audio_url", "video_url", "inline_data", "inlineData"}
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


class ContentPart(BaseModel):
    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        """By default it is a note, as for a call in a turn that cannot have one."""
        return [foreign_item(self.model_dump(exclude_unset=True), field, adjustments)]


def parts_of(
    content: str | Sequence[ContentPart | Foreign] | None, field: str, adjustments: Adjustments
) -> tuple[Part, ...]:
    if content is None or isinstance(content, str):
        return () if content is None else (content,)
    parts: list[Part] = []
    for part in content:
        if isinstance(part, Foreign):
            parts.append(foreign_part(part.fields, field, adjustments))
        else:
            parts += part.read(field, adjustments)
    return tuple(parts)


def or_foreign(*own_types: str) -> WrapValidator:
    """Follows `by_type()`. A tool's data may have the `type` of a part, and other fields.

    It is then foreign. Only a part of the protocol's `own_types` that holds nothing is an error.
    """

    def part(sent: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(sent)
        except ValidationError:
            is_empty = not any(value for name, value in sent.items() if name != "type")
            if is_empty and sent["type"] in own_types:
                raise
        is_text = is_empty and sent["type"].endswith("text")
        return TextPart(type="text", text="") if is_text else Foreign.model_validate(sent)

    return WrapValidator(part)


class TextPart(ContentPart):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: Text

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [self.text]


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: Text

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [self.refusal]


class ImageUrl(BaseModel):
    url: str


class ImagePart(ContentPart):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str | None = None
    file_id: Text = ""

    @model_validator(mode="after")
    def _names_an_image(self) -> Self:
        if not (self.image_url or self.file_id):
            raise ValueError("an image needs an `image_url`")
        return self

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        image = self.image_url
        url = image.url if isinstance(image, ImageUrl) else image or None
        return [_image(url, self.file_id, field)]


class File(BaseModel):
    file_data: Text = ""
    file_url: Text = ""
    file_id: Text = ""
    filename: Text = ""

    def part(self, field: str) -> Part:
        return _file(self.file_data or self.file_url, self.filename or self.file_id or None, field)


class FilePart(ContentPart):
    type: Literal["file"]
    file: File

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [self.file.part(field)]


class InputFile(ContentPart, File):
    type: Literal["input_file"]

    @model_validator(mode="after")
    def _names_a_file(self) -> Self:
        if not (self.file_data or self.file_url or self.file_id):
            raise ValueError("a file needs `file_data`")
        return self

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [self.part(field)]


class Source(BaseModel):
    type: Literal["base64", "url", "file", "text", "content"]
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None

    @property
    def address(self) -> str | None:
        return self.url if self.data is None else as_data_url(self.data, self.media_type)


class ImageBlock(ContentPart):
    type: Literal["image"]
    source: Source

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [_image(self.source.address or None, self.source.file_id, field)]


class DocumentSource(Source):
    content: str | Items[Annotated[TextPart | ImageBlock | Foreign, by_type()]] | None = None


class DocumentBlock(ContentPart):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        source, context = self.source, filter(None, [self.context])
        if source.type != "text" and source.content is None:
            url = source.address if source.data else source.url
            return [*context, _file(url, self.title or source.file_id, field)]
        inner = parts_of(
            source.data if source.type == "text" else source.content, field, adjustments
        )
        text = "\n".join(part for part in inner if isinstance(part, str))
        others = [part for part in inner if not isinstance(part, str)]
        return [*context, document_note(text, self.title), *others]


class SearchResult(ContentPart):
    type: Literal["search_result"]
    source: str = ""
    title: str | None = None
    content: Items[TextPart]

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        text = "\n".join([self.source, *(inner.text for inner in self.content)])
        return [document_note(text, self.title)]


class ToolReference(ContentPart):
    """A tool that a search has found."""

    type: Literal["tool_reference"]
    tool_name: str

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [self.tool_name]


ShownPart = (
    TextPart
    | RefusalPart
    | ImagePart
    | FilePart
    | InputFile
    | ImageBlock
    | DocumentBlock
    | SearchResult
    | ToolReference
)
InnerContent = str | Items[Annotated[ShownPart | Foreign, by_type(), or_foreign()]]
"""That of a tool's result, which is never refused."""


def as_parts(content: Any) -> Any:
    """A message's content as a text or as typed parts."""
    if type(content) is list:  # Not for a tool's result, where such an object is data.
        content = [_with_type(item, _ATTACHED) for item in content]
    return _as_parts(content)


def _as_parts(content: Any) -> Any:
    """Clients also send one bare part, strings in a list, and a tool's result as plain JSON."""
    if content is None or isinstance(content, str):
        return content
    items = [_with_type(i, {"text"}) for i in content] if isinstance(content, list) else [content]
    if items and not any(isinstance(item, str) or _is_typed(item) for item in items):
        return _json(content)
    return [item if _is_typed(item) else {"type": "text", "text": _json(item)} for item in items]


def as_output(content: Any) -> Any:
    """The same for a tool's result. JavaScript leaves out the text of one that is undefined."""
    parts = _as_parts(content)
    if not isinstance(parts, list):
        return parts
    return [part | {"text": ""} if part == {"type": "text"} else part for part in parts]


def _with_type(item: Any, types: set[str]) -> Any:
    """In Bedrock's, Gemini's and vLLM's parts, the one key may stand for the `type`."""
    is_untyped = isinstance(item, dict) and len(item) == 1 and item.keys() <= types
    return {"type": next(iter(item))} | item if is_untyped else item


def _is_typed(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("type"), str)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def unseen(kind: str, name: str | None, field: str) -> Gap:
    """For audio or video."""
    cause = f"`{field}` holds {kind}, which this model cannot be given."
    note = left_out_note(kind, name, "It cannot be shown here.")
    return Gap(field, "media", cause, "Send a transcript or a description as text.", note)


def _only_named(kind: str, name: str | None, field: str) -> Gap:
    """For a file or an image at an address, or in another's store."""
    cause = f"`{field}` only names {kind}, and this server cannot get it."
    note = left_out_note(kind, name, "It cannot be shown here.")
    return Gap(field, "attachment", cause, _SEND_BYTES, note)


def no_content(field: str) -> Gap:
    cause = f"`{field}` is missing its text."
    return Gap(field, "message", cause, "Send that as the message's `content`.", "")


def _image(url: str | None, name: str | None, field: str) -> Part:
    """LiteLLM's users send a PDF as an image."""
    if url is None:
        return _only_named("an image", name, field)
    is_pdf = media_type_of(url) == "application/pdf"
    return Document(url, None, field) if is_pdf else Image(url, place=field)


def _file(source: str | None, name: str | None, field: str) -> Part:
    """`source` is a `data:` URL, bare base64 or an address; None for a file in another's store."""
    if not source or ("://" in source[:16] and not is_data_url(source)):
        return _only_named("a file", name or source, field)
    media_type = media_type_of(source)
    if media_type.startswith("image/") and not media_type.startswith("image/svg"):
        return Image(source, place=field)
    return Document(as_data_url(source), name, field)


def foreign_part(
    part: Json, field: str, adjustments: Adjustments, *, shows_ids: bool = True
) -> Part:
    """Content of a type or shape that no protocol has: an attachment, or else a tool's data.

    Agents pass on attachments as they got them, from MCP servers and frameworks.
    """
    kind, fields = part["type"], _flattened(part)
    name = _first_text(fields, "filename", "title", "uri")
    media_type = _first_text(fields, "media_type", "mediaType", "mime_type", "mimeType")
    data = _first_text(fields, "data", "base64", "blob") if media_type else None
    # Without data, a mere `video` is more likely a search result than an attachment.
    if kind in _UNSEEN and (data or kind not in ("audio", "video")):
        return unseen(_UNSEEN[kind], name, field)
    if kind == "image_url" and (url := _first_text(fields, "image_url", "url")):
        return _image(url, None, field)
    if kind == "resource" and (text := _first_text(fields, "text")):
        return document_note(text, name)
    if kind in _FILES and (source := data or _first_text(fields, "file_data", "image_url")):
        is_bare = ":" not in source[:16]
        return _file(as_data_url(source, media_type) if is_bare else source, name, field)
    note = _note(part, _BOOKKEEPING if shows_ids else _BOOKKEEPING | _IDS)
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
