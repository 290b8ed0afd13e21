"""Settings as flags, so that each option is declared once."""

import argparse
import os
from collections.abc import Collection
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError

S = TypeVar("S", bound=PipelineSettings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, settings: type[PipelineSettings], only: Collection[str] = ()
) -> None:
    fields = settings.model_fields
    from_variable = "?" if os.environ.get("TOKENWAY_MODEL") else None
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs=from_variable,
        default=argparse.SUPPRESS,
        help=fields["model"].description,
    )
    for name, field in fields.items():
        if name in ("model", "engine_args") or (only and name not in only):
            continue
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.description}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is list:
            options |= {"action": "append", "help": f"{field.description} May be repeated."}
        elif field.default is not None:
            options["help"] += f" Default: {field.default}."
            if all(isinstance(choice, str) for choice in get_args(field.annotation)):
                options["choices"] = get_args(field.annotation) or None
        parser.add_argument(flag(name), **options)


def read_settings(settings: type[S], arguments: argparse.Namespace) -> S:
    """Flags win over `TOKENWAY_*` variables."""
    given = {
        name: value for name, value in vars(arguments).items() if name in settings.model_fields
    }
    try:
        return settings(**given)
    except ValidationError as error:
        name, message = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        where = flag(name) if name in given else f"TOKENWAY_{name.upper()}"
        raise SetupError(f"{where}: {message}") from None
