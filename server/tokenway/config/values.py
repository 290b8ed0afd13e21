"""The kinds of value that options take, in every spelling: as a flag, a variable or in a file."""

import json
import re
import shlex
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

T = TypeVar("T")

MIB = 1 << 20
_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:[eE]\+?\d\d?)?)([kKmMgGtT]?)")


class Options(BaseModel):
    """A subclass's docstring is its heading in `--help`, and each field's is its help."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )


def read_count(value: Any) -> Any:
    """As in vLLM, `32k` is 32,000 and `32K` is 32,768."""
    if not isinstance(value, str) or not (found := _COUNT.fullmatch(value.strip())):
        return value
    number, suffix = found.groups()
    if not suffix:
        return Decimal(number)
    power = "kmgt".index(suffix.lower()) + 1
    return int(Decimal(number) * (1024 if suffix.isupper() else 1000) ** power)


def _from_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _items(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.split(",")]


def _words(value: Any) -> Any:
    """A JSON list, words as a shell reads them, or flags and values between commas."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return _from_json(value)
    between_flags = re.sub(r",\s*(?=--?[a-zA-Z])", " ", value)
    return shlex.split(re.sub(r"(?<!\S)(--?[\w.-]+),", r"\1 ", between_flags))


Count = Annotated[int, Field(gt=0), BeforeValidator(read_count)]
Secret = Annotated[SecretStr, Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
OptionalPath = Annotated[Path | None, BeforeValidator(lambda value: value or None)]
"""An empty one is not set, as in vLLM."""
Listed = Annotated[list[T], BeforeValidator(_items)]
Words = Annotated[list[str], BeforeValidator(_words)]
FromJson = Annotated[T, BeforeValidator(_from_json)]
