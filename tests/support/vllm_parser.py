"""A program that reports what `vllm serve`'s own parser has, and what it and we make of lines.

python vllm_parser.py OUTPUT.json LINE...
"""

import json
import shlex
import sys
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tokenway.cli.main import parse_arguments, sources_of
from tokenway.core.errors import SetupError
from tokenway.engines.vllm.config import parse_flags


def flags_of(parser):
    """By name, each flag's number of values and all its spellings."""
    flags = {}
    for spelling, action in parser._option_string_actions.items():
        name = next(word for word in action.option_strings if word.startswith("--"))[2:]
        flag = flags.setdefault(name, {"nargs": action.nargs, "spellings": []})
        flag["spellings"].append(spelling)
    del flags["help"]
    return flags


def compare(parser, line):
    """The engine arguments that differ, as [vLLM's, ours], or our refusal."""
    words = ["serve", *shlex.split(line)]
    try:
        (settings,) = sources_of(parse_arguments(words)).load().models
        ours = vars(parse_flags(settings))
    except SetupError as error:
        return error.message
    theirs = vars(parser.parse_args(words))
    theirs["model"] = theirs["model_tag"] or theirs["model"]
    theirs["served_model_name"] = theirs["served_model_name"] or [theirs["model"]]
    return {name: [theirs[name], value] for name, value in ours.items() if theirs[name] != value}


def main(output, *lines):
    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers())
    report = {
        "flags": flags_of(serve),
        "engine_flags": list(flags_of(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()))),
        "lines": {line: compare(parser, line) for line in lines},
    }
    Path(output).write_text(json.dumps(report, default=repr))


if __name__ == "__main__":
    main(*sys.argv[1:])
