"""An image as the pixels that a model's processor gets."""

import base64
import io

import PIL.Image
import PIL.ImageOps

from tokenway.core.conversation import Image
from tokenway.core.errors import InvalidRequest


def open_picture(image: Image) -> PIL.Image.Image:
    try:
        picture = PIL.Image.open(io.BytesIO(base64.b64decode(image.url.partition(",")[2])))
        PIL.ImageOps.exif_transpose(picture, in_place=True)
        if not picture.has_transparency_data:
            return picture if picture.mode == "RGB" else picture.convert("RGB")
        # Transparency becomes white, as it does on a vLLM server.
        white, layer = PIL.Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    except OSError:
        raise InvalidRequest("An image is damaged.", "messages") from None
    white.paste(layer, mask=layer)
    return white
