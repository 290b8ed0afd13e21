"""`tokenway export`."""

import argparse
import asyncio
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tokenway.cli.session_sources import open_source
from tokenway.config.export_options import EXPORT_VARIABLES, ExportOptions
from tokenway.config.layers import Layer, flag_of, given_layer, validated
from tokenway.core.errors import SetupError
from tokenway.sessions.export import Export, ExportQuery
from tokenway.sessions.training_files import JsonLines, Parquet, TrainingFile

_SQLITE_HEADER = b"SQLite format 3\0"
_FILTERS = ("rewarded", "search", "key", "session", "group", "closed", "cursor", "weight_version")


async def _export(options: ExportOptions, file: TrainingFile) -> str:
    chosen = options.model_dump(include=set(_FILTERS), exclude_defaults=True)
    query = ExportQuery(**chosen | {"key": options.key or None})
    async with open_source(options) as source:
        await (export := Export(query, source, file)).run()
    if export.is_empty:
        flags = " and ".join(flag_of(name) for name in _FILTERS if getattr(options, name))
        cause = f"No trajectory fits {flags}" if flags else "There is no session to export"
        raise SetupError(f"{cause}, so nothing was written. Only an admin's key sees all sessions.")
    return export.report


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
                report = asyncio.run(_export(options, file))
            finally:
                file.finish()
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    print(report, file=sys.stderr)
    return 0
