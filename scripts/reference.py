"""Writes docs/reference.md from the command-line parser and the settings.

Usage: .venv/bin/python scripts/reference.py
"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from tokenway.cli.main import build_parser
from tokenway.config.export_options import EXPORT_VARIABLES, ExportOptions
from tokenway.config.keys import KeyEntry
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS, flag_of, variable_of
from tokenway.config.server_settings import SERVER_GROUPS
from tokenway.config.settings import MODEL_GROUPS, Adapter, BatchOptions, SamplingDefaults
from tokenway.config.values import Options

PAGE = Path(__file__).resolve().parent.parent / "docs/reference.md"

_OPENING = """\
<!-- scripts/reference.py writes this page. Change that script or the settings' docstrings. -->

# Reference of flags, variables and fields

A setting is listed by its flag, its variable and its field in
[the configuration file](configuration.md). A flag wins over its variable, and both win over the
file. `tokenway serve` also takes [the flags of `vllm serve`](from-vllm.md).

- A switch has an opposite, such as `--no-strict`. In a variable or the file it is `true` or
  `false`.
- A list is a repeated flag, a variable with commas between the items, or a YAML list.
- An empty variable counts as unset.
- A count or a size may be written as in vLLM, where `32k` is 32,000 and `32K` is 32,768. So 64 MiB
  is `64M`. Times are in seconds.
"""
_SERVER_TITLE, _MODEL_TITLE = "The server's settings", "A model's settings"
_SERVER = f"""\
## {_SERVER_TITLE}

In the file these stand at the top, beside the lists `models` and `keys`.
[operations.md](operations.md#limits) says what happens past a limit.
"""
_MODEL = f"""\
## {_MODEL_TITLE}

In the file these stand in an entry of `models`, or at the top for every model.
"""
_KEY = """\
## A key's fields

These stand in an entry of `keys`, which needs a `name` and exactly one of the four fields that
begin with `key`. They have no flags. [keys.md](keys.md) explains keys and quotas.
"""
_GROUPS = {group.__doc__: group for group in (*SERVER_GROUPS, *MODEL_GROUPS)}
_COMMAND_GROUPS = {group.__doc__: group for group in (BatchOptions, ExportOptions)}
_WITH_VARIABLE = {*SERVER_FIELDS, *MODEL_FIELDS, *BatchOptions.model_fields, "config"}
_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_DAY = 86_400
_NOT_FLAGS = {"engine_args": "-- FLAGS"}


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _code(words: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{word}`" for word in words)


def _default(name: str, field: FieldInfo) -> str:
    value = None if field.default == "" else field.default
    if isinstance(value, bool | str):
        return _code([value if isinstance(value, str) else json.dumps(value)])
    if not isinstance(value, int | float):
        return ""
    if name.endswith("_bytes"):
        for unit, size in _UNITS.items():
            if value % size == 0:
                return f"{value // size} {unit}"
    if name.endswith("_ttl") and value % _DAY == 0:
        return f"{value:,} ({value // _DAY} days)"
    return str(value) if name == "port" else f"{value:,}"


def _values(field: FieldInfo) -> str:
    """What the type says that the description does not."""
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    schema = schema.get("anyOf", [schema])[0]
    if "enum" in schema:
        return f"One of {_code(schema['enum'])}."
    if schema.get("type") == "array":
        return "A list."
    if "minimum" in schema and "maximum" in schema:
        return f"From {schema['minimum']:g} to {schema['maximum']:g}."
    return ""


def _row(names: Iterable[str], name: str, field: FieldInfo) -> list[str]:
    meaning = f"{field.description or ''} {_values(field)}"
    return [_code(names, "<br>"), _default(name, field), meaning]


def _fields(group: type[BaseModel]) -> str:
    rows = (_row([name], name, field) for name, field in group.model_fields.items())
    return _table(["Field", "Default", "Meaning"], rows)


def _settings(group: type[Options]) -> str:
    rows = (
        _row([_NOT_FLAGS.get(name, flag_of(name)), variable_of(name), name], name, field)
        for name, field in group.model_fields.items()
    )
    return f"### {group.__doc__}\n\n" + _table(["Setting", "Default", "Meaning"], rows)


def _link(title: str) -> str:
    anchor = "".join(c for c in title.lower().replace(" ", "-") if c.isalnum() or c == "-")
    return f"[{title[0].lower()}{title[1:]}](#{anchor})"


def _command(name: str, summary: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    variables = EXPORT_VARIABLES if name == "export" else _WITH_VARIABLE
    rows, links = [], []
    for section in parser._action_groups:
        if section.title in _GROUPS:
            links.append(_link(section.title))
            continue
        group = _COMMAND_GROUPS.get(section.title)
        for action in (a for a in section._group_actions if a.dest != "help"):
            names = action.option_strings[:1] or [str(action.metavar)]
            names += [variable_of(action.dest)] * (action.dest in variables)
            if group:
                rows.append(_row(names, action.dest, group.model_fields[action.dest]))
            else:
                rows.append([_code(names, "<br>"), "", action.help or ""])
    yield f"### `tokenway {name}`\n"
    yield f"{summary[0].upper()}{summary[1:]}: `{parser.usage}`\n"
    yield _table(["Argument", "Default", "Meaning"], rows)
    if len(links) == len(_GROUPS):
        yield f"It also takes {_link(_SERVER_TITLE)} and {_link(_MODEL_TITLE)}.\n"
    elif links:
        yield f"It also takes these groups of settings: {', '.join(links)}.\n"


def _parts() -> Iterator[str]:
    yield _OPENING
    yield "## Commands\n\nEach has `--help`, and `tokenway --version` prints the version.\n"
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for choice in commands._choices_actions:
        yield from _command(choice.dest, str(choice.help), commands.choices[choice.dest])
    yield _SERVER
    yield from map(_settings, SERVER_GROUPS)
    yield _MODEL
    yield from map(_settings, MODEL_GROUPS)
    yield "### Inside `override_generation_config`\n\n" + _fields(SamplingDefaults)
    yield "### An adapter in `lora_modules`, written as an object\n\n" + _fields(Adapter)
    yield _KEY
    yield _fields(KeyEntry)


def page() -> str:
    return "\n".join(_parts())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
