"""Parses the command line and runs a command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from tokenway.cli import inspect
from tokenway.cli.batch import run_batch
from tokenway.cli.flags import add_flags, read_settings
from tokenway.config.settings import BatchSettings, FormatSettings, PipelineSettings, Settings
from tokenway.core import logs
from tokenway.core.errors import TokenwayError
from tokenway.http.workers import serve

_EPILOG = "Each flag has a TOKENWAY_* variable. Flags after -- go to the engine."


def _serve(arguments: argparse.Namespace) -> int:
    settings = read_settings(Settings, arguments)
    logs.configure(settings.log_level)
    return serve(settings)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenway", description="Exact token ids in, vLLM generating."
    )
    parser.add_argument("--version", action="version", version=version("tokenway"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("serve", help="serve a model", epilog=_EPILOG, allow_abbrev=False)
    add_flags(command, Settings)
    command.set_defaults(run=_serve)

    command = commands.add_parser(
        "batch", help="run an OpenAI Batch file", epilog=_EPILOG, allow_abbrev=False
    )
    add_flags(command, BatchSettings)
    command.add_argument("input", metavar="IN.jsonl", type=Path)
    command.add_argument("output", metavar="OUT.jsonl", type=Path, help="Resumed if it exists.")
    command.set_defaults(run=run_batch)

    command = commands.add_parser("render", help="show a request's prompt", allow_abbrev=False)
    add_flags(command, PipelineSettings, only=FormatSettings.model_fields)
    command.add_argument("request", metavar="REQUEST.json", help="A chat request, or - for stdin.")
    command.add_argument("--json", action="store_true", help="Print the ids and the text as JSON.")
    command.set_defaults(run=inspect.render)

    command = commands.add_parser(
        "check", help="say what was detected and what looks wrong", allow_abbrev=False
    )
    add_flags(command, PipelineSettings, only=FormatSettings.model_fields)
    command.set_defaults(run=inspect.check)
    return parser


def parse_arguments(words: list[str]) -> argparse.Namespace:
    split = words.index("--") if "--" in words else len(words)
    arguments = build_parser().parse_args(words[:split])
    if engine_args := words[split + 1 :]:
        arguments.engine_args = engine_args
    return arguments


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    try:
        sys.exit(arguments.run(arguments))
    except TokenwayError as error:
        sys.exit(f"tokenway: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)
