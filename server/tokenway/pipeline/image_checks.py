"""Decodes a request's images, and holds them to the limits."""

import asyncio
import base64
import io
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import replace

import PIL.Image
import PIL.ImageOps

from tokenway.config.settings import PipelineSettings
from tokenway.core.adjustments import Adjustments, left_out_note
from tokenway.core.conversation import Conversation, Gap, Image
from tokenway.core.data_urls import is_data_url, read_data_url
from tokenway.core.errors import InvalidRequest
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.fitting import report_gap
from tokenway.pipeline.task import Task
from tokenway.templates.history import sort_results

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
Fetch = Callable[[str, str], Awaitable[bytes]]
"""From an address, and the field that holds it, to the file."""
_ADVICE = "Mend that, or leave the image out."

# Our own pixel limit applies.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


async def check_images(
    task: Task, settings: PipelineSettings, adjustments: Adjustments, fetch: Fetch | None = None
) -> Task:
    """The newest go first, so that those over a limit are the oldest.

    Without `fetch`, an image at an address stays as it is.
    """
    if not isinstance(conversation := task.source, Conversation) or not conversation.images:
        return task
    loader, messages = _Loader(settings, task.n, fetch), list(conversation.messages)
    question = conversation.question_index
    for index in reversed(range(len(messages))):
        parts = list(messages[index].parts)
        for at in reversed(range(len(parts))):
            if isinstance(image := parts[at], Image) and (fetch or is_data_url(image.url)):
                try:
                    parts[at] = await loader.load(image.url, image.place)
                except InvalidRequest as error:
                    parts[at] = note = left_out_note("an image", None, "It could not be loaded.")
                    gap = Gap(image.place, "image", error.message, _ADVICE, note)
                    report_gap(gap, "messages", adjustments, is_asked=index == question)
        messages[index] = replace(messages[index], parts=tuple(parts))
    loaded = replace(conversation, messages=tuple(messages))
    # Most templates put tool results in call order, and the images must match their placeholders.
    ordered = replace(conversation, messages=tuple(sort_results(messages)))
    return replace(task, source=loaded if ordered.images == loaded.images else ordered)


class _Loader:
    """An image that fails counts too, so that the limits bound the work."""

    def __init__(self, settings: PipelineSettings, choices: int, fetch: Fetch | None) -> None:
        self._fetch = fetch
        self._settings = settings
        self._choices = choices
        self._count = self._pixels = self._bytes = 0

    async def load(self, url: str, param: str) -> Image:
        settings = self._settings
        self._count += 1
        check_limit(self._count, settings, "max_images", param)
        self._spend(param)
        if self._fetch and not is_data_url(url):
            data = await self._fetch(url, param)
        else:
            data = await asyncio.to_thread(_decode, url, param)
        check_limit(len(data), settings, "max_image_bytes", param)
        return await asyncio.to_thread(self._inspect, data, param)

    def _spend(self, param: str, pixels: int = 0, size: int = 0) -> None:
        self._pixels += pixels
        self._bytes += size
        # A replica decodes an image for each choice, and a short URL can lead to a large file.
        check_limit(self._pixels * self._choices, self._settings, "max_request_pixels", param)
        check_limit(self._pixels, self._settings, "max_decoded_pixels", param)
        check_limit(self._bytes * self._choices, self._settings, "max_request_bytes", param)

    def _inspect(self, data: bytes, param: str) -> Image:
        try:
            with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
                pixels = picture.width * picture.height
                check_limit(pixels, self._settings, "max_image_pixels", param)
                self._spend(param, pixels, len(data) * 4 // 3)
                picture.load()
                PIL.ImageOps.exif_transpose(picture, in_place=True)  # As the engine will.
                kind = picture.get_format_mimetype()
        except PIL.Image.DecompressionBombError:
            raise InvalidRequest(
                f"An image in `{param}` has too many pixels (--max-image-pixels).", param
            ) from None
        except InvalidRequest:
            raise
        except Exception:  # Pillow's readers fail in many ways, and only on the caller's bytes.
            raise InvalidRequest(
                f"An image in `{param}` is damaged, or not PNG, JPEG, WebP or GIF.", param
            ) from None
        return Image(f"data:{kind};base64,{base64.b64encode(data).decode()}", pixels)


def _decode(url: str, param: str) -> bytes:
    if (file := read_data_url(url)) is None:
        raise InvalidRequest(f"An image's data: URL in `{param}` is not valid base64.", param)
    return file.data
