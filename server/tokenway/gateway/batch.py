"""Runs an OpenAI Batch file. The output file is the only state, so any run can be resumed."""

import asyncio
import fcntl
import json
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.errors import (
    InvalidRequest,
    Overloaded,
    ReplicaLost,
    SetupError,
    TokenwayError,
    Unavailable,
)
from tokenway.gateway.callers import Caller
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.run import Run, load_attachments
from tokenway.protocols.decoding import decode_json, member
from tokenway.protocols.endpoints import ENDPOINTS, error_body
from tokenway.protocols.long_json import dumps


class Line(NamedTuple):
    number: int
    custom_id: str | None
    request: Json | InvalidRequest

    @property
    def key(self) -> str | int:
        """An id still names its request after the input is sorted or extended."""
        return self.number if self.custom_id is None else self.custom_id


def _open_input(path: Path) -> IO[bytes]:
    """It is read twice, which a pipe does not allow."""
    if path.is_file():
        return path.open("rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with path.open("rb") as pipe:
        shutil.copyfileobj(pipe, copy)
    copy.flush()
    return copy


def read_lines(source: IO[bytes], path: Path, limits: Limits) -> Iterator[Line]:
    first_use: dict[str, int] = {}
    os.lseek(source.fileno(), 0, os.SEEK_SET)
    # Undecodable bytes survive to fail their own line, not the whole file.
    with open(
        source.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
    ) as file:
        for number, text in enumerate(file, 1):
            if "\0" in text and number <= 2:
                raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.")
            if number == 1 and text.lstrip().startswith("["):
                raise SetupError(f"{path} is a JSON array. Write one request a line.")
            if not text.strip():
                continue
            try:
                request = decode_json(
                    text.strip().lstrip("\ufeff").encode(errors="surrogateescape"), limits
                )
                custom_id = request.get("custom_id") if isinstance(request, dict) else None
                if not isinstance(custom_id, str):
                    raise InvalidRequest(
                        "It must be an object with a string `custom_id`.", "custom_id"
                    )
                if first_use.setdefault(custom_id, number) != number:
                    raise InvalidRequest(
                        f"Line {first_use[custom_id]} has the same `custom_id`, {custom_id!r}.",
                        "custom_id",
                    )
            except InvalidRequest as error:
                error.message = error.message.replace("at line 1 column", "at column")
                yield Line(number, None, error)
            else:
                yield Line(number, custom_id, request)


class Batch:
    def __init__(self, source: Path, target: Path, limits: Limits) -> None:
        self._source, self._target, self._limits = source, target, limits
        self.outcomes: Counter[str] = Counter()
        try:
            self._input = _open_input(source)
            keys = [line.key for line in self._lines()]
            if target.exists() and target.samefile(source):
                raise SetupError("The output file must not be the input file.")
            self._file: IO[bytes] = target.open("a+b")
        except OSError as error:
            raise SetupError(f"Cannot open {error.filename or source}: {error.strerror}.") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {target}.") from None
        self._done = self._recover(target)
        self.total = len(keys)
        self.outcomes["done before"] = sum(key in self._done for key in keys)

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._input, self._source, self._limits)

    def _recover(self, target: Path) -> set[str | int]:
        """Reads what is finished, and removes a last line that was left half written."""
        done: set[str | int] = set()
        self._file.seek(0)
        size = 0
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and b'{"id":"batch_req_'.startswith(text[:17]):
                self._file.truncate(size)
                break
            size += len(text)
            try:
                if text.strip():
                    result = json.loads(text)
                    error, custom_id = result["error"], result["custom_id"]
                    done.add(error["line"] if custom_id is None else custom_id)
            except (ValueError, KeyError, TypeError):
                raise SetupError(f"Line {number} of {target} is not a batch result.") from None
        return done

    def close(self) -> None:
        self._input.close()
        with suppress(OSError):  # What could not be written has been reported.
            self._file.close()

    def _write(self, result: Json) -> None:
        try:
            self._file.write(dumps(result) + b"\n")
            self._file.flush()
        except OSError as error:
            raise SetupError(f"Cannot write {self._target}: {error.strerror}.") from None

    async def run(self, gateway: Gateway, concurrency: int, advance: Callable[[], None]) -> None:
        """Raises if the engine is lost, leaving the unfinished lines for the next run."""
        lines = (line for line in self._lines() if line.key not in self._done)

        async def work() -> None:
            for line in lines:
                self._write(result := await _answer(line, gateway))
                self.outcomes["failed" if result["error"] else "succeeded"] += 1
                advance()

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* (Unavailable, SetupError) as errors:
            raise errors.exceptions[0] from None


async def _answer(line: Line, gateway: Gateway) -> Json:
    token = secrets.token_hex(12)
    url = str(line.request.get("url")) if isinstance(line.request, dict) else ""
    problem = None
    notes: Json = {}
    try:
        status, body = 200, await _reply(line.request, url, gateway, notes)
    except TokenwayError as error:
        if isinstance(error, Unavailable) and not _is_the_lines_own(error, gateway):
            raise Unavailable(f"Line {line.number}: {error.message}") from None
        status, body = error.status, error_body(url, error)
        message = f"Line {line.number}: {error.message}"
        problem = {
            "code": error.code,
            "message": message,
            "param": error.param,
            "line": line.number,
        }
    response = {"status_code": status, "request_id": f"req_{token}", "body": body}
    if "adjusted" in notes:
        response["adjusted"] = notes["adjusted"]
    return {
        "id": f"batch_req_{token}",
        "custom_id": line.custom_id,
        "response": response,
        "error": problem,
    }


def _is_the_lines_own(error: Unavailable, gateway: Gateway) -> bool:
    """A line that has lost two replicas must not be run again, even if none is left."""
    return isinstance(error, ReplicaLost) and not (error.should_retry and gateway.problem())


async def _on_a_thread(size: int, work: Callable[[], Any]) -> Any:
    return await asyncio.to_thread(work)


async def _reply(line: Json | InvalidRequest, url: str, gateway: Gateway, notes: Json) -> Json:
    if isinstance(line, InvalidRequest):
        raise line
    if url not in ENDPOINTS or line.get("method", "POST") != "POST":
        raise InvalidRequest(f"It must be a POST to one of {', '.join(ENDPOINTS)}.", "url")
    request = gateway.prepare(ENDPOINTS[url], member(line, "body"), Caller(), notes)
    if getattr(request.body, "stream", False):
        raise InvalidRequest("A batch cannot stream.", "stream")
    if request.needs_recall:
        await gateway.recall(request, _on_a_thread)
    await load_attachments(request)
    await gateway.give_keeper(request, _on_a_thread)
    may_start_over = True
    while True:
        run = await asyncio.to_thread(Run, request, gateway.ledger, time.monotonic(), notes)
        writer: Any = run.writer
        try:
            choices = await writer.job.collect(gateway.catalogue.limits)
            await run.keep(choices, _on_a_thread)
            reply: Json = writer.reply(choices)
            return reply
        except ReplicaLost as error:  # An answer under a grammar can only be done again.
            if not (may_start_over and error.should_retry):
                raise
            may_start_over = False
        except Overloaded:
            await asyncio.sleep(1)
        finally:
            run.complete()
