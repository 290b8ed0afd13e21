"""Checks images against the limits, and fetches those that the operator allows.

Engines only ever get `data:` URLs, so no replica fetches anything on a user's behalf.
"""

import asyncio
import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace

import aiohttp
import PIL.Image
import PIL.ImageOps
from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.core import notes
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image, Message
from tokenway.core.errors import InvalidRequest
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.documents import decode_data_url
from tokenway.pipeline.task import Task
from tokenway.templates.history import sort_results

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FETCH_SECONDS = 20

# Our own pixel limit applies.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


async def load_images(task: Task, settings: PipelineSettings, adjustments: Adjustments) -> Task:
    """The newest go first, so that those over a limit are the oldest."""
    if not isinstance(conversation := task.source, Conversation) or not conversation.images:
        return task
    loader, messages = _Loader(settings, task.n), list(conversation.messages)
    for index in reversed(range(len(messages))):
        parts = list(messages[index].parts)
        for place in reversed(range(len(parts))):
            if isinstance(image := parts[place], Image):
                try:
                    parts[place] = await loader.load(image.url, f"messages[{index}].content")
                except InvalidRequest as error:
                    if adjustments.is_strict or _is_new_question(messages, index):
                        raise
                    adjustments.add("messages", error.message)
                    parts[place] = notes.left_out("an image", None, "It could not be loaded.")
        messages[index] = replace(messages[index], parts=tuple(parts))
    loaded = replace(conversation, messages=tuple(messages))
    # Most templates put tool results in call order, and the images must match their placeholders.
    ordered = replace(conversation, messages=tuple(sort_results(messages)))
    return replace(task, source=loaded if ordered.images == loaded.images else ordered)


def _is_new_question(messages: Sequence[Message], index: int) -> bool:
    """Its sender can still mend it, and a reply without its image would be of no use."""
    is_last = index == len(messages) - 1 and messages[index].role == "user"
    return is_last and not (index and messages[index - 1].role == "tool")


class _Loader:
    """An image that fails counts too, so that the limits bound the work."""

    def __init__(self, settings: PipelineSettings, choices: int) -> None:
        self._settings = settings
        self._choices = choices
        self._count = self._pixels = self._bytes = 0

    async def load(self, url: str, param: str) -> Image:
        settings = self._settings
        self._count += 1
        check_limit(self._count, settings, "max_images", "images")
        self._spend(param)
        if url[:5].lower() != "data:":
            data = await _fetch(url, settings, param)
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
                "An image has too many pixels (--max-image-pixels).", param
            ) from None
        except InvalidRequest:
            raise
        except Exception:  # Pillow's readers fail in many ways, and only on the caller's bytes.
            raise InvalidRequest(
                "An image is damaged, or not PNG, JPEG, WebP or GIF.", param
            ) from None
        return Image(f"data:{kind};base64,{base64.b64encode(data).decode()}", pixels)


def _decode(url: str, param: str) -> bytes:
    is_base64 = url[: url.find(",")].lower().endswith(";base64")
    if not is_base64 or (data := decode_data_url(url)) is None:
        raise InvalidRequest("An image's data: URL is not valid base64.", param)
    return data


async def _fetch(address: str, settings: PipelineSettings, param: str) -> bytes:
    allowed = {host.lower() for host in settings.allowed_image_host}
    try:
        url = URL(address)
        if url.scheme not in ("http", "https") or url.host not in allowed:
            raise InvalidRequest(
                "This server does not fetch images from there. Send a data: URL, "
                "or have the host allowed with --allowed-image-host.",
                param,
            )
        timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
        # A redirect could lead to a host that is not allowed.
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise InvalidRequest(f"An image's URL gave status {response.status}.", param)
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                check_limit(len(data), settings, "max_image_bytes", param)
            return bytes(data)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise InvalidRequest(
            f"An image cannot be fetched ({type(error).__name__}).", param
        ) from None
