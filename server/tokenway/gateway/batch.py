"""Runs an OpenAI Batch file. The output file is the only state, so any run can be resumed."""

import asyncio
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, NamedTuple

from tokenway.config.limits import Limits
from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import (
    InvalidRequest,
    ReplicaLost,
    SetupError,
    TokenwayError,
    Unavailable,
)
from tokenway.core.threads import SMALL, Workload, workload
from tokenway.gateway.answer import ReplyChannel, answer
from tokenway.gateway.batch_output import Origin, Output
from tokenway.gateway.gateway import Gateway
from tokenway.pipeline.transcript import Recorder
from tokenway.protocols.decoding import decode_json, member
from tokenway.protocols.endpoints import ENDPOINTS, error_body

_MOST_NAMED = 20


class Line(NamedTuple):
    number: int
    custom_id: str | None
    request: Json | InvalidRequest
    digest: str
    """Of what it asks, however that is spelled."""

    @property
    def key(self) -> str | int:
        """An id still names its request after the input is sorted or extended."""
        return self.number if self.custom_id is None else self.custom_id


def _in_order(value: Any, name: str = "") -> Any:
    """Sorts each object's keys, except a schema's properties, whose order is that of the answer."""
    if isinstance(value, list):
        return [_in_order(item) for item in value]
    if isinstance(value, dict):
        keys = value if name == "properties" else sorted(value)
        return {key: _in_order(value[key], key) for key in keys}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _digest(asked: Any) -> str:
    return hashlib.sha256(json.dumps(_in_order(asked)).encode()).hexdigest()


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
                yield Line(number, None, error, _digest(text.strip()))
            else:
                asked = [request.get("method", "POST"), request.get("url"), request.get("body")]
                yield Line(number, custom_id, request, _digest(asked))


class Batch:
    def __init__(self, source: Path, target: Path, settings: PipelineSettings) -> None:
        self._source, self._target, self._settings = source, target, settings
        self.outcomes: Counter[str] = Counter()
        self.total = 0
        self.unchecked = 0
        """The results from before that do not say what they answer."""
        with ExitStack() as files:
            try:
                self._input = files.enter_context(_open_input(source))
                next(self._lines(), None)  # For an input in another format, no output is made.
                if target.exists() and target.samefile(source):
                    raise SetupError("The output file must not be the input file.")
                self._output = files.enter_context(closing(Output(target)))
                self._take_stock()
            except OSError as error:
                name = error.filename or source
                raise SetupError(f"Cannot open {name}: {error.strerror}.") from None
            self._files = files.pop_all()

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._input, self._source, self._settings)

    def _origin(self, line: Line) -> Origin:
        return Origin(self._settings.name, line.digest)

    def _is_done(self, line: Line) -> bool:
        kept = self._output.kept.get(line.key)
        return kept is not None and kept.origin in (None, self._origin(line))

    def _take_stock(self) -> None:
        """An answer to another question can neither count as done nor be thrown away unasked."""
        outdated: list[str] = []
        for line in self._lines():
            self.total += 1
            if not (kept := self._output.kept.get(line.key)):
                continue
            if self._is_done(line):
                self.outcomes["done before"] += 1
                self.unchecked += kept.origin is None
            elif kept.origin and kept.origin.model != self._settings.name:
                raise SetupError(
                    f"{self._target} has the answers of {kept.origin.model!r}, not of "
                    f"{self._settings.name!r}. Name a new output file, or if it is the same "
                    "model, give the old name with --served-model-name."
                )
            elif line.custom_id is not None:
                outdated.append(f"{line.custom_id!r} (line {kept.number})")
        if outdated:
            more = f" and {len(outdated) - _MOST_NAMED} more" * (len(outdated) > _MOST_NAMED)
            raise SetupError(
                f"{self._target} has results for requests that have since changed in "
                f"{self._source}: {', '.join(outdated[:_MOST_NAMED])}{more}. Delete those lines "
                "of the output to run them again, or name a new output file."
            )

    def close(self) -> None:
        self._files.close()

    async def run(self, gateway: Gateway, concurrency: int, advance: Callable[[], None]) -> None:
        """Raises if the engine is lost, leaving the unfinished lines for the next run."""
        lines = (line for line in self._lines() if not self._is_done(line))

        async def work() -> None:
            for line in lines:
                workload.set(Workload(SMALL + 1))  # On threads, while this one reads and writes.
                result = await _result(line, gateway)
                self._output.add(result | {"origin": self._origin(line)._asdict()})
                self.outcomes["failed" if result["error"] else "succeeded"] += 1
                advance()

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* (Unavailable, SetupError) as errors:
            raise errors.exceptions[0] from None
        self._output.finish()


async def _result(line: Line, gateway: Gateway) -> Json:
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


class _LineChannel(ReplyChannel):
    can_ask_again = False
    is_patient = True
    reply: Json

    def __init__(self, body: Any, limits: Limits, notes: Json) -> None:
        super().__init__(body)
        self.notes = notes
        self._limits = limits

    async def generate(self, writer: Any, recorder: Recorder) -> Sequence[Any]:
        if getattr(writer.body, "stream", False):
            raise InvalidRequest("A batch cannot stream.", "stream")
        choices: list[Any] = await writer.job.collect(self._limits)
        self.reply = writer.reply(choices)
        return choices

    async def finish(self, writer: Any, on_sent: Callable[[], None], *, is_changed: bool) -> None:
        on_sent()


async def _reply(line: Json | InvalidRequest, url: str, gateway: Gateway, notes: Json) -> Json:
    if isinstance(line, InvalidRequest):
        raise line
    if url not in ENDPOINTS or line.get("method", "POST") != "POST":
        raise InvalidRequest(f"It must be a POST to one of {', '.join(ENDPOINTS)}.", "url")
    channel = _LineChannel(member(line, "body"), gateway.catalogue.limits, notes)
    await answer(gateway, ENDPOINTS[url], channel)
    return channel.reply
