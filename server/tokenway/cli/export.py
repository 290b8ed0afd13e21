"""`tokenway export`."""

import argparse
import asyncio
import os
import secrets
import shutil
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tokenway.cli.session_sources import Source, open_source
from tokenway.config.export_options import EXPORT_VARIABLES, ExportOptions
from tokenway.config.layers import Layer, flag_of, given_layer, validated
from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound, SetupError
from tokenway.sessions.notes import is_rewarded
from tokenway.sessions.session import check_id
from tokenway.sessions.training_files import JsonLines, Parquet, TrainingFile

_PAGE = 64
_SQLITE_HEADER = b"SQLite format 3\0"
_FILTERS = ("rewarded", "search", "key", "session", "group", "closed", "cursor", "weight_version")


async def _pages(source: Source, id: str | None, **query: Any) -> AsyncIterator[Json]:
    while True:
        yield (page := await source(id, {"limit": _PAGE} | {n: v for n, v in query.items() if v}))
        if not page["has_more"]:
            return
        query["cursor"] = page["next_cursor"]


class _Export:
    def __init__(self, options: ExportOptions, source: Source, file: TrainingFile) -> None:
        self._options = options
        self._source = source
        self._file = file
        self.counts = Counter({"trajectories": 0, "sessions": 0, "tokens to train on": 0})

    async def run(self) -> None:
        options = self._options
        for id in dict.fromkeys(options.session):
            check_id(id)
            try:
                await self._add(id, options.key)
            except NotFound as error:
                raise SetupError(f"{id}: {error.message}") from None
        if options.search or not options.session:
            await self._add_listed()

    async def _add_listed(self) -> None:
        options = self._options
        query = options.model_dump(include={"search", "key", "group", "cursor"})
        closed = "true" if options.is_only_closed else None
        async for page in _pages(self._source, None, closed=closed, **query):
            for session in page["data"]:
                has_reward = is_rewarded(session) or session["has_call_rewards"]
                if session["id"] in options.session or (options.rewarded and not has_reward):
                    continue
                try:
                    await self._add(session["id"], session["key"])
                except NotFound:
                    self.counts["sessions removed meanwhile"] += 1
            if closed:
                self.counts["cursor"] = int(page["next_cursor"])

    async def _add(self, id: str, key: str | None) -> None:
        options, counts = self._options, self.counts
        before = counts["trajectories"]
        async for page in _pages(self._source, id, key=key, weight_version=options.weight_version):
            for row in page["data"]:
                is_wanted = is_rewarded(row) or not options.rewarded
                if is_wanted and options.group in (None, row["group"]):
                    self._file.add(row)
                    counts["trajectories"] += 1
                    counts["tokens to train on"] += sum(row["loss_mask"])
        counts["sessions"] += counts["trajectories"] > before


async def _export(options: ExportOptions, file: TrainingFile) -> Counter[str]:
    async with open_source(options) as source:
        await (export := _Export(options, source, file)).run()
    if not export.counts["trajectories"]:
        chosen = " and ".join(flag_of(name) for name in _FILTERS if getattr(options, name))
        cause = f"No trajectory fits {chosen}" if chosen else "There is no session to export"
        raise SetupError(f"{cause}, so nothing was written. Only an admin's key sees all sessions.")
    return export.counts


@contextmanager
def _output(path: Path) -> Iterator[IO[bytes]]:
    """A file is replaced only by a whole export, so that a trainer never reads half of one."""
    if path == Path("-"):
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():
        with path.open("wb") as pipe:
            yield pipe
    else:
        draft = path.resolve().with_name(f".tokenway-export-{secrets.token_hex(4)}")
        try:
            with draft.open("xb") as file:
                if path.exists():
                    shutil.copymode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
        finally:
            draft.unlink(missing_ok=True)


def _is_a_store(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def run_export(arguments: argparse.Namespace) -> int:
    for server in ("url", "uds"):
        if server in arguments and "store" in arguments:
            raise SetupError(f"Give --{server} or --store, but not both.")
    from_flags = Layer(vars(arguments), flag_of).only(ExportOptions.model_fields)
    options = validated(ExportOptions, [given_layer({}, EXPORT_VARIABLES), from_flags])
    if options.session and options.is_only_closed:
        raise SetupError("--closed and --cursor choose the sessions, so give no --session.")
    path: Path = arguments.output
    format = path.suffix.lower().lstrip(".") if options.format == "auto" else options.format
    try:
        if _is_a_store(path):
            raise SetupError(
                f"{path} is a database, which an export would replace. Name a new file."
            )
        with _output(path) as output:
            file = Parquet(output) if format == "parquet" else JsonLines(output)
            try:
                counts = asyncio.run(_export(options, file))
            finally:
                file.finish()
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    print(", ".join(f"{name}: {count}" for name, count in counts.items()), file=sys.stderr)
    return 0
