"""Fetches the images that the operator allows.

Engines only ever get `data:` URLs, so no replica fetches anything on a user's behalf.
"""

import aiohttp
from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import InvalidRequest
from tokenway.pipeline.checks import check_limit

_FETCH_SECONDS = 20


async def fetch_image(settings: PipelineSettings, address: str, param: str) -> bytes:
    allowed = {host.lower() for host in settings.allowed_image_host}
    try:
        url = URL(address)
        if url.scheme not in ("http", "https") or url.host not in allowed:
            raise InvalidRequest(
                f"This server does not fetch images from there. Send a data: URL in `{param}`, "
                "or have the host allowed with --allowed-image-host.",
                param,
            )
        timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
        # A redirect could lead to a host that is not allowed.
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise InvalidRequest(
                    f"An image's URL in `{param}` gave status {response.status}.", param
                )
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                check_limit(len(data), settings, "max_image_bytes", param)
            return bytes(data)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise InvalidRequest(
            f"An image in `{param}` cannot be fetched ({type(error).__name__}).", param
        ) from None
