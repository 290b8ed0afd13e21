"""Writes docs/reference.md from the code: its commands, settings, routes, errors and metrics.

Usage: .venv/bin/python scripts/reference.py
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from unittest.mock import Mock

from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tokenway.cli.main import build_parser
from tokenway.config import engine_flags, vllm_flags
from tokenway.config.export_options import EXPORT_VARIABLES, ExportOptions
from tokenway.config.keys import KeyEntry
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS, flag_of, variable_of
from tokenway.config.server_settings import SERVER_GROUPS, ServerSettings
from tokenway.config.settings import MODEL_GROUPS, Adapter, BatchOptions, SamplingDefaults
from tokenway.config.values import Options
from tokenway.core import metrics
from tokenway.core.errors import TokenwayError, UnsupportedParameter
from tokenway.families.registries import REASONING_PARSERS, TEMPLATES, TOOL_PARSERS
from tokenway.http.app import create_app
from tokenway.protocols.endpoints import ENDPOINTS
from tokenway.protocols.fields import Body

PAGE = Path(__file__).resolve().parent.parent / "docs/reference.md"

_OPENING = """\
<!-- scripts/reference.py writes this page. Change that script or the docstrings in the source. -->

# Reference

This page is made from the code. It has the [commands](#commands), the settings of
[the server](#the-servers-settings), [a model](#a-models-settings) and [a key](#a-keys-fields),
[vLLM's flags](#flags-of-vllm-serve), [the parsers' names](#names-of-templates-and-parsers),
[the routes](#routes), [the error codes](#error-codes) and [the metrics](#metrics).
Four more pages have tables of behaviour:

| Page | Subjects |
| --- | --- |
| [Requests and replies](reference/requests.md) | Parameters, adjustments, schemas, each protocol |
| [Models and formats](reference/models.md) | Families, format files, plugins, the Python API |
| [Sessions and training](reference/sessions.md) | Sessions, trajectories, engine control |
| [The server](reference/server.md) | Limits, health, quotas, the log, the store, the chart |

A setting is listed by its flag, its variable and its field in
[the configuration file](operations.md#the-configuration-file).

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
[Another table](reference/server.md#past-a-limit) says what happens past a limit.
"""
_MODEL = f"""\
## {_MODEL_TITLE}

In the file these stand in an entry of `models`, or at the top for every model.
"""
_KEY = """\
## A key's fields

These stand in an entry of `keys`, which needs a `name` and exactly one of the four fields that
begin with `key`. They have no flags. [The manual](operations.md#keys) explains keys and quotas.
"""
_VLLM = """\
## Flags of `vllm serve`

`tokenway serve` treats these flags as follows, and gives any other to the engine. `--hf-token`
stops the start only in a file, and every engine takes `--hf-overrides` for a Matryoshka model.
"""
_ROUTES = """\
## Routes

Each is also under `/models/NAME`, for that model alone. If a part of NAME reads as a route, write
its slashes as `%2F`. With `--record`, the routes that generate are also under `/sessions/ID`.
`/docs` and `/openapi.json` describe their fields, `/ui` is the page, and
`--engine-control` opens [further routes](reference/sessions.md#engine-control).
"""
_LACKING = """\
### Request fields that tokenway lacks

A value that asks for nothing, such as null or the default, is always taken.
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


def _by_value(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for key, value in mapping.items():
        keys[value].append(key)
    return keys


def _flags(names: Iterable[str]) -> str:
    return _code(f"--{name}" for name in names)


def _vllm_flags() -> str:
    def rows(reasons: Mapping[str, str], sentence: str) -> Iterator[list[str]]:
        for reason, names in _by_value(reasons).items():
            yield [_flags(names), sentence.format(reason)]

    renamed = {name: flag_of(field) for name, field in vllm_flags.RENAMED.items()}
    others = {
        "Not needed: vLLM no longer has them.": vllm_flags.RETIRED,
        "They only tune vLLM, so the transformers engine passes over them.": engine_flags.TUNING,
        "They change results, so that engine refuses them.": engine_flags.CHANGE_RESULTS,
    }
    return _table(
        ["Flags", "What happens"],
        [
            *rows(renamed, "It sets `{}`."),
            *rows(vllm_flags.IMPOSSIBLE | vllm_flags.REPLACED, "The start stops. {}"),
            *rows(vllm_flags.UNNEEDED, "Not needed: {}."),
            *([_flags(sorted(names)), meaning] for meaning, names in others.items()),
        ],
    )


def _names() -> str:
    registries = {
        "--chat-template": TEMPLATES,
        "--reasoning-parser": REASONING_PARSERS,
        "--tool-call-parser": TOOL_PARSERS,
    }
    rows = (
        [_code([flag]), ", ".join(_code(same, " = ") for same in _by_value(r._built_in).values())]
        for flag, r in registries.items()
    )
    return _table(["Flag", "Names"], rows)


def _routes() -> str:
    app = create_app(ServerSettings(), gateway=Mock(), active=Mock())
    rows = (
        [
            _code([f"{method.upper()} {path}"]),
            f"{operation['summary']}. {operation.get('description', '')}",
        ]
        for path, operations in app.openapi()["paths"].items()
        for method, operation in operations.items()
    )
    return _table(["Route", "Purpose"], rows)


def _refused(schema: type[Body]) -> Iterator[str]:
    """Each is tried, since a protocol may first translate it into a field of its own."""
    for name in schema.unsupported:
        try:
            schema.model_validate({name: "any"})
        except UnsupportedParameter:
            yield name
        except ValidationError:
            pass


def _lacking_fields(names_of: Callable[[type[Body]], Iterable[str]]) -> Iterator[list[str]]:
    """Those of every route that generates, and then each route's further ones."""
    lacking = {
        path: set(names_of(protocol.schema)) - protocol.schema.model_fields.keys()
        for path, protocol in ENDPOINTS.items()
    }
    generating = [path for path in ENDPOINTS if "generate" in ENDPOINTS[path].purposes]
    common = set.intersection(*(lacking[path] for path in generating))
    further = {
        path: _code(sorted(names - common if path in generating else names))
        for path, names in lacking.items()
    }
    yield ["All that generate", _code(sorted(common))]
    yield from ([_code(paths), names] for names, paths in _by_value(further).items() if names)


def _error_codes() -> str:
    codes, kinds = defaultdict(set), [TokenwayError]
    for kind in kinds:
        kinds += (sub for sub in kind.__subclasses__() if sub.__module__.startswith("tokenway."))
        codes[kind.status].add(kind.code)
    return _table(["Status", "Codes"], ([str(s), _code(sorted(codes[s]))] for s in sorted(codes)))


def _metrics() -> str:
    rows = (
        [
            _code([metric._name + "_total" * (metric._type == "counter")]),
            _code(metric._labelnames),
            metric._type,
            metric._documentation,
        ]
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
    )
    return _table(["Metric", "Labels", "Type", "Meaning"], rows)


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
    yield _VLLM
    yield _vllm_flags()
    yield "## Names of templates and parsers\n"
    yield "A parser may also be `none`, or `hf` for the tokenizer's `response_template`.\n"
    yield _names()
    yield _ROUTES
    yield _routes()
    yield _LACKING
    yield _table(["Routes", "Refused"], _lacking_fields(_refused))
    yield _table(["Routes", "Left out and reported"], _lacking_fields(lambda body: body.left_out))
    yield "## Error codes\n"
    yield _error_codes()
    yield "## Metrics\n"
    yield "They are summed over all workers. vLLM in process adds its own `vllm:*` metrics.\n"
    yield _metrics()


def page() -> str:
    return "\n".join(_parts())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
