"""A batch's output file. It only grows, and people may edit it between two runs."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.protocols.long_json import dumps

_START = b'{"id":"batch_req_'


class Origin(NamedTuple):
    """What a result is the answer to."""

    model: str
    request_sha256: str


class Kept(NamedTuple):
    """A result of an earlier run."""

    number: int
    """Of its line in the output."""
    origin: Origin | None
    """None in a file of a release that did not write it."""


class Output:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.kept: dict[str | int, Kept] = {}
        """By `custom_id`, or for a line of the input that has none, by its number."""
        self._is_file = path.is_file() or not path.exists()
        self._file = path.open("a+b" if self._is_file else "ab")
        self._lacks_newline = False
        try:
            if self._is_file:
                self._lock()
                self._read()
        except BaseException:
            self.close()
            raise
        self._size = os.fstat(self._file.fileno()).st_size

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {self._path}.") from None

    def _read(self) -> None:
        """It also removes a last line that was left half written."""
        with self._path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            for number, text in enumerate(file, 1):
                line = text.lstrip("\ufeff").encode(errors="surrogateescape")
                is_ended = line.endswith((b"\n", b"\r"))
                if not is_ended and _is_half_written(line):
                    self._file.truncate(self._file.seek(0, os.SEEK_END) - len(line))
                    return
                self._lacks_newline = not is_ended
                if line.strip():
                    self._keep(number, line)

    def _keep(self, number: int, line: bytes) -> None:
        try:
            key, origin = _read_result(line)
        except ValueError as error:
            raise SetupError(
                f"Line {number} of {self._path} is not a batch result: {error}. "
                "Mend or delete that line, or name a new output file."
            ) from None
        self.kept[key] = Kept(number, origin)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot write {self._path}: {error.strerror}.") from None

    def _check_untouched(self) -> None:
        """An editor saves by renaming a new file over ours, where further results would be lost."""
        with suppress(FileNotFoundError):
            named, ours = self._path.stat(), os.fstat(self._file.fileno())
            if os.path.samestat(named, ours) and ours.st_size == self._size:
                return
        raise SetupError(f"{self._path} was changed or moved during the run.")

    def add(self, result: Json) -> None:
        line = b"\n" * self._lacks_newline + dumps(result) + b"\n"
        with self._writing():
            if self._is_file:
                self._check_untouched()
            self._file.write(line)
            self._file.flush()
        self._size, self._lacks_newline = self._size + len(line), False

    def finish(self) -> None:
        """Returns once the results are on the disk."""
        if self._is_file:
            with self._writing():
                self._check_untouched()
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # What could not be written has been reported.
            self._file.close()


def _read_result(line: bytes) -> tuple[str | int, Origin | None]:
    try:
        result = json.loads(line.decode().rstrip())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON breaks at column {error.colno}") from None
    origin = None
    match result:
        case {"origin": {"model": str(model), "request_sha256": str(digest)}}:
            origin = Origin(model, digest)
    match result:
        case {"custom_id": str(custom_id), "error": _}:
            return custom_id, origin
        case {"custom_id": None, "error": {"line": int(number)}}:
            return number, origin
    raise ValueError("it needs a string `custom_id`, and an `error` that may be null")


def _is_half_written(line: bytes) -> bool:
    """The start of a result of ours. A whole one, or one that an edit broke, is not."""
    try:
        from_json(line)
    except ValueError as error:
        return _START.startswith(line[: len(_START)]) and str(error).startswith("EOF")
    return False
