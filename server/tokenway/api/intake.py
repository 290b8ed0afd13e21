"""Reads a request's body, and does the work on large ones off the event loop."""

import asyncio
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request

from tokenway.api.decoding import decode_json, validate
from tokenway.api.endpoints import Endpoint, check_model
from tokenway.api.fields import Body
from tokenway.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from tokenway.pipeline.core import Pipeline
from tokenway.pipeline.task import Task
from tokenway.settings import Settings

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_LARGE_BODY = 32 * 1024
# Every further thread would take its turn at the GIL before the event loop gets it back.
_THREADS = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prompts")


async def read_body(request: Request, settings: Settings) -> bytes:
    limit = settings.max_body_bytes
    too_large = f"The body is over this server's limit of {limit} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(too_large)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise UnsupportedEncoding("The only content encodings are gzip and deflate.")
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    chunks, size, received = [], 0, 0
    try:
        async with asyncio.timeout(settings.stall_timeout):
            async for chunk in request.stream():
                received += len(chunk)
                chunks.append(inflater.decompress(chunk, limit + 1 - size) if inflater else chunk)
                size += len(chunks[-1])
                if max(size, received) > limit:
                    raise TooLarge(too_large)
    except zlib.error:
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    except TimeoutError:
        raise RequestTimeout("The body took too long to arrive (--stall-timeout).") from None
    return b"".join(chunks)


class Intake:
    """One request's body."""

    def __init__(self, data: bytes, pipeline: Pipeline) -> None:
        self._data = data
        self._is_large = len(data) > _LARGE_BODY
        self._pipeline = pipeline

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._is_large:
            return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
        return work(*arguments)

    def json(self) -> Any:
        """Only once: the bytes are let go, since a request may then wait or run for long."""
        data, self._data = self._data, b""
        return decode_json(data, self._pipeline.settings)

    def body(self, schema: type[B], raw: Any = None) -> B:
        settings = self._pipeline.settings
        body = validate(schema, self.json() if raw is None else raw, settings)
        check_model(body.model, settings.name)
        return body

    async def task(self, endpoint: Endpoint, raw: Any = None) -> tuple[Any, Task]:
        def convert() -> tuple[Any, Task]:
            body = self.body(endpoint.schema, raw)
            return body, endpoint.to_task(body, self._pipeline.model)

        body, task = await self.compute(convert)
        return body, await self._pipeline.load_images(task)
