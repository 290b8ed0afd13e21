"""Checks images against the limits, and fetches those that the operator allows.

Engines only ever get `data:` URLs, so no replica fetches anything on a user's behalf.
"""

import asyncio
import base64
import io
import warnings
from dataclasses import replace

import aiohttp
import PIL.Image
import PIL.ImageOps
from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Conversation, Image
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.task import Task
from tokenway.templates.history import sort_results

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FETCH_SECONDS = 20

# Our own pixel limit applies.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


async def load_images(task: Task, model: ModelFormat, settings: PipelineSettings) -> Task:
    if not isinstance(task.source, Conversation) or not task.source.images:
        return task
    if not model.template.value.takes_images:
        raise InvalidRequest("This model takes no images.", "messages")
    return replace(task, source=await _with_loaded_images(task.source, task.n, settings))


async def _with_loaded_images(
    conversation: Conversation, choices: int, settings: PipelineSettings
) -> Conversation:
    check_limit(len(conversation.images), settings, "max_images", "images")
    messages = list(conversation.messages)
    pixels = size = 0
    for index, message in enumerate(messages):
        param, parts = f"messages[{index}].content", list(message.parts)
        for place, part in enumerate(parts):
            if isinstance(part, Image):
                image = parts[place] = await _load(part.url, settings, param)
                pixels += image.pixels * choices  # A replica decodes it for each choice.
                check_limit(pixels, settings, "max_request_pixels", param)
                check_limit(pixels // choices, settings, "max_decoded_pixels", param)
                size += len(image.url) * choices  # A short URL can lead to a large file.
                check_limit(size, settings, "max_request_bytes", param)
        messages[index] = replace(message, parts=tuple(parts))
    loaded = replace(conversation, messages=tuple(messages))
    # Most templates put tool results in call order, and the images must match their placeholders.
    ordered = replace(conversation, messages=tuple(sort_results(messages)))
    return loaded if ordered.images == loaded.images else ordered


async def _load(url: str, settings: PipelineSettings, param: str) -> Image:
    if url[:5].lower() == "data:":
        data = await asyncio.to_thread(_decode, url, param)
    else:
        data = await _fetch(url, settings, param)
    check_limit(len(data), settings, "max_image_bytes", param)
    return await asyncio.to_thread(_inspect, data, settings, param)


def _decode(url: str, param: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        pass
    raise InvalidRequest("An image's data: URL is not valid base64.", param)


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


def _inspect(data: bytes, settings: PipelineSettings, param: str) -> Image:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            check_limit(picture.width * picture.height, settings, "max_image_pixels", param)
            picture.load()
            PIL.ImageOps.exif_transpose(picture, in_place=True)  # As the engine will.
            kind = picture.get_format_mimetype()
    except PIL.Image.DecompressionBombError:
        raise InvalidRequest("An image has too many pixels (--max-image-pixels).", param) from None
    except InvalidRequest:
        raise
    except Exception:  # Pillow's readers fail in many ways, and only on the caller's bytes.
        raise InvalidRequest("An image is damaged, or not PNG, JPEG, WebP or GIF.", param) from None
    return Image(
        f"data:{kind};base64,{base64.b64encode(data).decode()}", picture.width * picture.height
    )
