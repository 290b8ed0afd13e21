"""Settings as flags, so that each option is declared once."""

import argparse
import os
from collections.abc import Iterable
from typing import Any, get_args, get_origin

from tokenway.config.layers import flag_of, given_layer, validated
from tokenway.config.settings import PipelineSettings
from tokenway.config.values import Options


def add_model(parser: argparse.ArgumentParser, *, is_optional: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if is_optional or os.environ.get("TOKENWAY_MODEL") else None,
        default=argparse.SUPPRESS,
        help=PipelineSettings.model_fields["model"].description,
    )


def add_flags(parser: argparse.ArgumentParser, groups: Iterable[type[Options]]) -> None:
    for group in groups:
        section = parser.add_argument_group(group.__doc__)
        for name, field in group.model_fields.items():
            if name in ("model", "engine_args"):
                continue
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.description}
            choices = get_args(field.annotation)
            if field.annotation is bool:
                options["action"] = argparse.BooleanOptionalAction
            elif get_origin(field.annotation) is list:
                options |= {"action": "append", "help": f"{field.description} May be repeated."}
            elif choices and all(isinstance(choice, str) for choice in choices):
                options |= {"choices": choices, "type": str.lower}
            if type(field.default) in (str, int, float) and field.default != "":
                options["help"] += f" Default: {field.default}."
            if "choices" not in options and field.annotation is not bool:
                options["metavar"] = name.rpartition("_")[2].upper()
            section.add_argument(flag_of(name), **options)


def read_settings(arguments: argparse.Namespace) -> PipelineSettings:
    """For a command with one model and no server."""
    layer = given_layer(vars(arguments), PipelineSettings.model_fields)
    return validated(PipelineSettings, [layer], "MODEL")
