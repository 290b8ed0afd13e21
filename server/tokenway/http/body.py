"""Reads a request's body, and takes it to a prompt off the event loop where that takes long."""

import asyncio
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request

from tokenway.config.settings import Settings
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from tokenway.http.threads import SMALL, run_by_size
from tokenway.pipeline.core import Pipeline
from tokenway.pipeline.task import Task
from tokenway.protocols.decoding import decode_json, validate
from tokenway.protocols.endpoints import Endpoint, check_model
from tokenway.protocols.fields import Body

T = TypeVar("T")
B = TypeVar("B", bound=Body)


async def read_body(request: Request, settings: Settings) -> bytes:
    limit, state = settings.max_body_bytes, request.scope["state"]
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
                if inflater:
                    chunk = await asyncio.to_thread(inflater.decompress, chunk, limit + 1 - size)
                chunks.append(chunk)
                size += len(chunk)
                if max(size, received) > limit:
                    raise TooLarge(too_large)
                state.hold(size)
    except zlib.error:
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    except TimeoutError:
        raise RequestTimeout("The body took too long to arrive (--stall-timeout).") from None
    return b"".join(chunks)


class Intake:
    """One request's body."""

    def __init__(self, data: bytes, pipeline: Pipeline) -> None:
        self._data = data
        self._pipeline = pipeline
        self.size = len(data)
        self.image_bytes = 0

    def json(self) -> Any:
        """Only once: the bytes are let go, since a request may then wait or run for long."""
        data, self._data = self._data, b""
        return decode_json(data, self._pipeline.settings)

    def body(self, schema: type[B], raw: Any) -> B:
        settings = self._pipeline.settings
        body = validate(schema, raw, settings)
        check_model(body.model, settings.name)
        return body

    def task(self, endpoint: Endpoint, raw: Any) -> tuple[Any, Task]:
        body = self.body(endpoint.schema, raw)
        return body, endpoint.to_task(body, self._pipeline.model)

    async def prepare(
        self, read: Callable[[Any], tuple[Any, Task]], finish: Callable[[Any, Task], T]
    ) -> T:
        """Both steps take one turn in a lane if they can, so that waiting bodies stay unparsed."""

        def begin() -> list[T] | tuple[Any, Task]:
            body, task = read(self.json())
            has_images = isinstance(task.source, Conversation) and task.source.images
            if has_images or (self.size <= SMALL and not task.is_light):
                return body, task
            return [finish(body, task)]

        if isinstance(begun := await run_by_size(self.size, begin), list):
            return begun[0]
        body, task = begun[0], await self._pipeline.load_images(begun[1])
        if isinstance(task.source, Conversation):
            self.image_bytes = sum(len(image.url) for image in task.source.images)
        return await run_by_size(max(self.size, SMALL + 1), lambda: finish(body, task))
