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
from typing import IO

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


async def _items(source: Source, id: str | None, **query: str | None) -> AsyncIterator[Json]:
    while True:
        page = await source(id, {"limit": _PAGE} | {n: v for n, v in query.items() if v})
        for item in page["data"]:
            yield item
        if not page["has_more"]:
            return
        query["cursor"] = page["next_cursor"]


async def _sessions(
    source: Source, options: ExportOptions
) -> AsyncIterator[tuple[str, str | None]]:
    """The id and the key of each one."""
    for id in dict.fromkeys(options.session):
        check_id(id)
        yield id, options.key
    if options.search or not options.session:
        async for session in _items(source, None, search=options.search, key=options.key):
            is_wanted = is_rewarded(session) or not options.rewarded
            if is_wanted and session["id"] not in options.session:
                yield session["id"], session["key"]


async def _export(options: ExportOptions, file: TrainingFile) -> Counter[str]:
    counts = Counter({"trajectories": 0, "sessions": 0, "tokens to train on": 0})
    async with open_source(options) as source:
        async for id, key in _sessions(source, options):
            before = counts["trajectories"]
            try:
                async for trajectory in _items(source, id, key=key):
                    if is_rewarded(trajectory) or not options.rewarded:
                        file.add(trajectory)
                        counts["trajectories"] += 1
                        counts["tokens to train on"] += sum(trajectory["loss_mask"])
            except NotFound as error:
                if id in options.session:
                    raise SetupError(f"{id}: {error.message}") from None
                counts["sessions removed meanwhile"] += 1
            counts["sessions"] += counts["trajectories"] > before
    if not counts["trajectories"]:
        flags = ("rewarded", "search", "key", "session")
        chosen = " and ".join(f"--{flag}" for flag in flags if getattr(options, flag))
        cause = f"No trajectory fits {chosen}" if chosen else "There is no session to export"
        raise SetupError(f"{cause}, so nothing was written. Only an admin's key sees all sessions.")
    return counts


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
    if "url" in arguments and "store" in arguments:
        raise SetupError("Give --url or --store, but not both.")
    from_flags = Layer(vars(arguments), flag_of).only(ExportOptions.model_fields)
    options = validated(ExportOptions, [given_layer({}, EXPORT_VARIABLES), from_flags])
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
