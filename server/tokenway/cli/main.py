"""Parses the command line and runs a command."""

import argparse
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tokenway.cli.flags import add_flags, add_model
from tokenway.cli.vllm_line import SortedLine, sort_words
from tokenway.config.export_options import ExportOptions
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS
from tokenway.config.limits import Limits
from tokenway.config.server_settings import SERVER_GROUPS
from tokenway.config.settings import MODEL_GROUPS, BatchOptions, FormatSettings, RequestSettings
from tokenway.config.sources import Config, Sources
from tokenway.core import logs
from tokenway.core.errors import TokenwayError
from tokenway.tokens.export_process import export_early

logger = logging.getLogger(__name__)

_EPILOG = "Each flag has a TOKENWAY_* variable. Flags after -- go to the engine."
_SERVE_EPILOG = (
    "Each flag has a TOKENWAY_* variable, and a key in the file of --config. The flags of "
    "`vllm serve` work too, and any after -- go to the engine as they are."
)
_RENDERING_GROUPS = (FormatSettings, RequestSettings)


def _imported_when_run(name: str) -> Callable[..., Any]:
    """Each command takes up to a second to import, and needs little of the others'."""
    return lambda *arguments: resolve_name(name)(*arguments)


serve = _imported_when_run("tokenway.http.workers:serve")


def sources_of(arguments: argparse.Namespace) -> Sources:
    flags = {n: v for n, v in vars(arguments).items() if n in MODEL_FIELDS | SERVER_FIELDS}
    path = arguments.config or os.environ.get("TOKENWAY_CONFIG")
    return Sources(flags, Path(path) if path else None, arguments.notes, arguments.unknown)


def load_config(arguments: argparse.Namespace) -> tuple[Sources, Config]:
    """`VLLM_API_KEY` guards `vllm serve`, so the same line must not start an open server."""
    sources = sources_of(arguments)
    config = sources.load()
    if config.keys or not (key := os.environ.get("VLLM_API_KEY")):
        return sources, config
    if any(model.is_in_process for model in config.models):
        flags = {**sources.flags, "api_key": [key]}
        note = "clients must send the key in VLLM_API_KEY"
    else:  # Beside replicas, it is likely theirs.
        flags = {**sources.flags}
        note = "VLLM_API_KEY is not used: give --api-key for clients, or --upstream-api-key"
    sources = replace(sources, flags=flags, notes=[*sources.notes, note])
    return sources, sources.load()


def _serve(arguments: argparse.Namespace) -> Any:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    if arguments.hub_token:
        os.environ["HF_TOKEN"] = arguments.hub_token
    sources, config = load_config(arguments)
    logs.configure(config.server.log_level, config.server.log_format)
    for note in config.notes:
        logger.info(note)
    if config.server.workers == 1:  # Workers read the files themselves.
        export_early(config.models[0].location)
    return serve(sources, config)


def _add_serve(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add_model(command, is_optional=True)
    command.add_argument("--config", metavar="FILE.yaml", help="Models, named keys and any flag.")
    add_flags(command, (*SERVER_GROUPS[:2], *MODEL_GROUPS, *SERVER_GROUPS[2:]))
    command.set_defaults(run=_serve)
    return command


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenway", description="Exact token ids in, vLLM generating."
    )
    parser.add_argument("--version", action="version", version=version("tokenway"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    usage = "tokenway serve [MODEL] [--config FILE.yaml] [flags]"
    _add_serve(
        commands.add_parser(
            "serve", help="serve models", usage=usage, epilog=_SERVE_EPILOG, allow_abbrev=False
        )
    )

    command = commands.add_parser(
        "batch",
        help="run an OpenAI Batch file",
        usage="tokenway batch MODEL IN.jsonl OUT.jsonl [flags]",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    add_model(command)
    add_flags(command, (BatchOptions, *MODEL_GROUPS, Limits))
    command.add_argument("input", metavar="IN.jsonl", type=Path, help="The requests, one a line.")
    command.add_argument(
        "output", metavar="OUT.jsonl", type=Path, help="The results. Resumed if it exists."
    )
    command.set_defaults(run=_imported_when_run("tokenway.cli.batch:run_batch"))

    command = commands.add_parser(
        "export",
        help="write recorded sessions as a training file",
        usage="tokenway export OUT [--url URL | --store URL] [flags]",
        epilog="--api-key, --store and --store-password have TOKENWAY_* variables.",
        allow_abbrev=False,
    )
    command.add_argument("output", metavar="OUT", type=Path, help="A file, or - for stdout.")
    add_flags(command, [ExportOptions])
    command.set_defaults(run=_imported_when_run("tokenway.cli.export:run_export"))

    command = commands.add_parser(
        "render",
        help="show a request's prompt",
        usage="tokenway render MODEL REQUEST.json [flags]",
        allow_abbrev=False,
    )
    _add_rendering_flags(command)
    command.add_argument("request", metavar="REQUEST.json", help="A chat request, or - for stdin.")
    command.add_argument("--json", action="store_true", help="Print the ids and the text as JSON.")
    command.set_defaults(run=_imported_when_run("tokenway.cli.inspect:render"))

    command = commands.add_parser(
        "check",
        help="say what was detected and what looks wrong",
        usage="tokenway check MODEL [flags]",
        allow_abbrev=False,
    )
    _add_rendering_flags(command)
    command.add_argument(
        "--print-format", action="store_true", help="Print only a file for --format-file."
    )
    command.set_defaults(run=_imported_when_run("tokenway.cli.inspect:check"))
    return parser


def _add_rendering_flags(command: argparse.ArgumentParser) -> None:
    add_model(command)
    add_flags(command, _RENDERING_GROUPS)
    command.add_argument(
        "--max-model-len", default=argparse.SUPPRESS, metavar="LEN", help="The context length."
    )


def parse_arguments(words: list[str]) -> argparse.Namespace:
    split = words.index("--") if "--" in words else len(words)
    own, line = words[:split], SortedLine()
    if own[:1] == ["serve"]:
        actions = _add_serve(argparse.ArgumentParser())._actions
        switches = [flag for a in actions if a.nargs == 0 for flag in a.option_strings]
        with_values = [flag for a in actions if a.nargs != 0 for flag in a.option_strings]
        line = sort_words(own[1:], switches, with_values)
        own[1:] = line.words
    arguments = build_parser().parse_args(own)
    if engine_args := [*line.engine_args, *words[split + 1 :]]:
        arguments.engine_args = engine_args
    if line.fits_to_memory:
        arguments.max_model_len = None
    arguments.notes, arguments.unknown = line.notes, line.unknown
    arguments.hub_token = line.hub_token
    return arguments


def main() -> None:
    gc.set_threshold(20_000)  # What the imports allocate stays, so there is little to look for.
    try:
        arguments = parse_arguments(sys.argv[1:])
        sys.exit(arguments.run(arguments))
    except TokenwayError as error:
        sys.exit(f"tokenway: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)
