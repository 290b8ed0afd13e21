"""The YAML file of `--format-file`, which `tokenway check` also prints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tokenway.config.text_files import read_yaml
from tokenway.core.errors import SetupError
from tokenway.formats.turns import Calls, Reasoning
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_formats, call_parser
from tokenway.parsers.declared_reasoning import reasoning_format, reasoning_parser

Form = TypeVar("Form", CallFormat, ReasoningFormat)
MOST_CALL_FORMATS = 16


class Declared(NamedTuple):
    """None for a part that the file leaves to detection."""

    reasoning: Reasoning | None = None
    calls: Calls | None = None


def read_format_file(path: Path) -> Declared:
    content = read_yaml(path)
    try:
        return _declared(content)
    except ValueError as error:
        raise SetupError(f"{path}: {error}.") from None


def _declared(content: Any) -> Declared:
    if not isinstance(content, dict) or not content:
        raise ValueError("the file must be a mapping with `reasoning`, `calls` or both")
    for key in content.keys() - Declared._fields:
        raise ValueError(f"`{key}` is unknown; the file takes `reasoning` and `calls`")
    found = Declared()
    if "reasoning" in content:
        form = _form(ReasoningFormat, content["reasoning"], "reasoning", reasoning_parser)
        found = found._replace(reasoning=reasoning_parser(form))
    if "calls" in content:
        is_list = isinstance(content["calls"], list)
        entries = content["calls"] if is_list else [content["calls"]]
        if not 0 < len(entries) <= MOST_CALL_FORMATS:
            raise ValueError(f"`calls` takes from 1 to {MOST_CALL_FORMATS} formats")
        forms = [
            _form(CallFormat, entry, f"calls[{place}]" if is_list else "calls", call_parser)
            for place, entry in enumerate(entries)
        ]
        found = found._replace(calls=call_parser(*forms))
    return found


def _form(kind: type[Form], fields: Any, where: str, build: Callable[[Form], object]) -> Form:
    if not isinstance(fields, dict):
        raise ValueError(f"`{where}` must be a mapping of fields")
    for name, text in fields.items():
        # Either would be taken as a part of the markup, which then never matches.
        if isinstance(text, str) and "\\n" in text:
            raise ValueError(f"`{where}.{name}` needs double quotes, for \\n to be a line break")
        if isinstance(text, str) and text.startswith(("“", "„", "‘")):
            raise ValueError(f"`{where}.{name}` is in curly quotes; use straight ones")
    try:
        form = kind.model_validate(fields)
        build(form)
    except ValidationError as error:
        raise ValueError(_cause(kind, error, where)) from None
    except ValueError as error:
        raise ValueError(f"in `{where}`, {error}") from None
    return form


def _cause(kind: type[Form], error: ValidationError, where: str) -> str:
    # A mistyped name also leaves a field missing, and is the more useful of the two.
    unknown = [found for found in error.errors() if found["type"] == "extra_forbidden"]
    first: ErrorDetails = (unknown or error.errors())[0]
    name = ".".join([where, *map(str, first["loc"])])
    if first["type"] == "extra_forbidden":
        return f"`{name}` is unknown; the fields are {', '.join(kind.model_fields)}"
    if first["type"] == "missing":
        return f"`{name}` is missing"
    if first["type"] == "string_type":
        return f"`{name}` must be a text in quotes, since YAML reads {{ and [ as collections"
    if first["type"] == "value_error":
        return f"in `{where}`, {first['msg'].removeprefix('Value error, ')}"
    return f"`{name}`: {first['msg']}"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Double quotes keep a pattern on one line, and show its white space."""
        style = None if data.replace("-", "_").isidentifier() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_format_file(reasoning: Reasoning, calls: Calls | None) -> str:
    """Empty if neither parser has a declaration."""

    def fields(form: CallFormat | ReasoningFormat) -> dict[str, Any]:
        return form.model_dump(exclude_defaults=True, exclude={"hint"})

    content: dict[str, Any] = {}
    if form := reasoning_format(reasoning):
        content["reasoning"] = fields(form)
    if forms := list(map(fields, call_formats(calls))):
        content["calls"] = forms if len(forms) > 1 else forms[0]
    if not content:
        return ""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 16)
