"""A client's JSON Schema: how it is read, and how a finished value is checked against it."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import Any

from tokenway.core.conversation import Json
from tokenway.grammars import checker, patterns
from tokenway.grammars.budget import Budget, OverLimit
from tokenway.grammars.lookup import TYPE_NAMES, as_list, has_type, resolve
from tokenway.grammars.regex import UnsupportedPattern


class Fault(Exception):
    """What is wrong with a schema, and where."""

    def __init__(self, keyword: str, path: str, cause: str) -> None:
        shown = path if len(path) < 300 else f"{path[:150]}...{path[-100:]}"
        super().__init__(f"`{keyword}` at {shown}: {cause}")
        self.keyword = keyword


class Impossible(Fault):
    """No value fits. A union can do without such a branch."""


def below(path: str, *steps: str | int) -> str:
    """A JSON pointer, for a message."""
    return "/".join([path, *(str(s)[:64].replace("~", "~0").replace("/", "~1") for s in steps)])


# String formats: the pattern that a grammar holds each to, and those that the check uses.
_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"(?:{_CLOCK}:[0-5][0-9]|23:59:60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})?"
_SECONDS = r"[0-9]+(?:\.[0-9]+)?S"
_HOURS = f"T(?:[0-9]+H(?:[0-9]+M)?(?:{_SECONDS})?|[0-9]+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_IN_URI = r"[a-zA-Z0-9._~!$&'()*+,;=:@/?#%\[\]-]"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}*"
_BASE64 = "[A-Za-z0-9+/]"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_CHECKED_FORMATS = {
    # RFC 3339 demands an offset and whole seconds. But pydantic gives these names to its naive
    # times and to `timedelta`, and zod says with a pattern where it wants an offset.
    "time": _TIME,
    "date-time": f"(?:{_DATE})[Tt]{_TIME}",
    "duration": f"-?P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    # JSON Schema does not define these.
    "url": r"[a-zA-Z][a-zA-Z0-9+.-]*:\S+",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(
        ("base64", "byte"), f"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?"
    ),
}
FORMATS = _CHECKED_FORMATS | {
    "date": _DATE,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uuid": _uuid(),
    # These allow more than the format does, since their exact patterns are slow to compile.
    "ipv6": "[0-9a-fA-F:.]{2,45}",
    "hostname": "[a-zA-Z0-9.-]+",
    "uri": _URI,
    "uri-reference": f"{_IN_URI}*",
    "email": r"[ -~]+@[a-zA-Z0-9.:\[\]-]+",
}

_QUICK = 5_000_000
"""A weight times the length of a text. Below it, a check takes some milliseconds at most."""
_CPU_SECONDS, _WAIT_SECONDS = 2, 30
_WAITERS = ThreadPoolExecutor(4, thread_name_prefix="checks")


@dataclass(frozen=True, slots=True)
class Schema:
    definitions: list[Json | bool]
    """The root, and then what references lead to."""
    paths: list[str]
    """Where each of them stood."""
    weight: float
    """About what one character of a value can cost to check. It is infinite where none can tell."""

    @staticmethod
    def reference(place: int) -> str:
        return f"#/$defs/{place}"

    async def fault_in(self, text: str) -> str | None:
        """Why the text is no JSON value that fits, if it is none."""
        definitions = {str(place): each for place, each in enumerate(self.definitions)}
        task = (text, {"$ref": self.reference(0), "$defs": definitions}, _CHECKED_FORMATS)
        if (self.weight + 50) * (len(text) + 500) < _QUICK:
            return checker.fault_in(*task)
        return await asyncio.get_running_loop().run_in_executor(_WAITERS, _in_a_process, task)


def _in_a_process(task: object) -> str | None:
    try:
        ended = subprocess.run(
            [sys.executable, "-P", checker.__file__, str(_CPU_SECONDS)],
            input=json.dumps(task).encode(),
            capture_output=True,
            timeout=_WAIT_SECONDS,
            start_new_session=True,  # Ctrl-C drains the server, and must not fail a check.
            check=True,
        )
    except subprocess.SubprocessError:
        return f"it could not be checked within {_CPU_SECONDS} seconds of CPU and 1 GiB"
    fault: str | None = json.loads(ended.stdout)
    return fault


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < inf


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is(str), value))


_SUBSCHEMA = (
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = [
    f"{end}{noun}"
    for end in ("min", "max")
    for noun in ("Length", "Items", "Properties", "Contains")
]
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SHAPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_SUBSCHEMA, (_is(dict, bool), "a schema")),
    **dict.fromkeys((*_LISTED, "enum"), (_is(list), "a list")),
    **dict.fromkeys(_NAMED, (_is(dict), "an object")),
    **dict.fromkeys(_COUNTS, (_is_count, "a count")),
    **dict.fromkeys(_BOUNDS, (_is_number, "a number")),
    **dict.fromkeys(("pattern", "format", "$ref"), (_is(str), "a string")),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), (_is(), "written as a `$ref`")),
    "const": (lambda _: True, "a value"),
    "type": (
        lambda named: all(name in TYPE_NAMES.values() for name in as_list(named) or [named]),
        f"one of {', '.join(TYPE_NAMES.values())}, or a list of them",
    ),
    "multipleOf": (lambda step: _is_number(step) and step > 0, "above 0"),
    "uniqueItems": (_is(bool), "true or false"),
    "required": (_is_names, "a list of names"),
    "dependentRequired": (
        lambda lists: isinstance(lists, dict) and all(map(_is_names, lists.values())),
        "an object with lists of names",
    ),
}
KEYWORDS = frozenset(_SHAPES)


Skip = Callable[[Fault], None]


def read(written: Json | bool, budget: Budget, skip: Skip | None = None) -> Schema:
    """Reads a schema of any draft into one of draft 2020-12 that is sure to be well formed.

    A keyword that has no clear meaning is left out and goes to `skip`, as do listed values that
    are all of the wrong type. Without `skip` the first raises `Fault`, and the second are kept.

    Only the keywords that demand something are kept, and every reference leads into one list of
    definitions. The grammar and the check both start from the result, so they cannot disagree on
    it.
    """
    return _Reader(written, budget, skip).run()


def _in_todays_draft(written: Json) -> Json:
    schema = {key: value for key, value in written.items() if value is not None or key == "const"}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_a_switch = isinstance(schema.get(exclusive), bool)
        if is_a_switch and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    # Lua and PHP write an empty object and an empty list alike.
    for keyword in (*_SUBSCHEMA, *_NAMED, "required", "prefixItems"):
        if schema.get(keyword) == [] or (keyword == "required" and schema.get(keyword) == {}):
            del schema[keyword]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    if isinstance(dependencies := schema.get("dependencies"), dict):
        lists = {name: each for name, each in dependencies.items() if isinstance(each, list)}
        others = {name: each for name, each in dependencies.items() if name not in lists}
        schema = {"dependentRequired": lists, "dependentSchemas": others, **schema}
    return schema


def _mistyped_values(schema: Json) -> list[str]:
    """The keywords whose values `type` rules out, which no author means.

    Tools list an integer's values as strings, or the values of a list's items on the list.
    """
    listed = {"enum": schema.get("enum"), "const": "const" in schema and [schema["const"]]}
    return [
        keyword
        for keyword, values in listed.items()
        if values and "type" in schema and not any(has_type(v, schema["type"]) for v in values)
    ]


class _Reader:
    def __init__(self, root: Json | bool, budget: Budget, skip: Skip | None) -> None:
        self._root = root
        self._budget = budget
        self._skip = skip
        self._names = {id(root): 0}
        self._targets: list[tuple[Any, str]] = [(root, "#")]
        """What references lead to, each with its path. The first is the root."""
        self._weights: list[float] = []
        self._references: list[list[int]] = []

    def run(self) -> Schema:
        definitions = []
        for target, path in self._targets:
            self._weights.append(0)
            self._references.append([])
            definitions.append(self._schema(target, path))
        return Schema(definitions, [path for _, path in self._targets], self._weight())

    def _weight(self) -> float:
        weights = self._weights
        try:
            for name in TopologicalSorter(dict(enumerate(self._references))).static_order():
                weights[name] += sum(float(weights[other]) for other in self._references[name])
        except CycleError:
            return inf
        return weights[0]

    def _schema(self, written: Any, path: str) -> Json | bool:
        self._weights[-1] += 1
        if isinstance(written, bool):
            return written
        if not isinstance(written, dict):
            parent, _, keyword = path.rpartition("/")
            self._leave_out(Fault(keyword, parent, "a schema must be an object"))
            return True
        schema: Json = {}
        for keyword, value in _in_todays_draft(written).items():
            if keyword not in _SHAPES:
                continue
            fits, shape = _SHAPES[keyword]
            try:
                if not fits(value):
                    raise _Unclear(f"it must be {shape}")
                schema[keyword] = self._value(keyword, value, below(path, keyword))
            except (_Unclear, UnsupportedPattern) as error:
                self._leave_out(Fault(keyword, path, str(error)))
                if keyword == "patternProperties":  # Nothing tells its keys from the others.
                    schema[keyword] = {"": True}
            except OverLimit as error:
                raise Fault(keyword, path, str(error)) from None
        for keyword in _mistyped_values(schema) if self._skip else ():
            del schema[keyword]
            self._leave_out(Fault(keyword, path, "it has no value of the `type` beside it"))
        return schema

    def _leave_out(self, fault: Fault) -> None:
        if self._skip is None:
            raise fault from None
        self._skip(fault)

    def _value(self, keyword: str, value: Any, path: str) -> Any:
        if keyword.startswith("unevaluated"):  # Each one can double the work of those inside it.
            self._weights[-1] = inf
        if keyword in _SUBSCHEMA:
            return self._schema(value, path)
        if keyword in _LISTED:
            return [self._schema(each, below(path, n)) for n, each in enumerate(value)] or [False]
        if keyword in _NAMED:
            names = map(self._pattern, value) if keyword == "patternProperties" else value
            pairs = zip(names, value.values(), strict=True)
            return {name: self._schema(each, below(path, name)) for name, each in pairs}
        if keyword in _COUNTS:
            return min(int(value), 2**53)
        match keyword:
            case "pattern":
                return self._pattern(value)
            case "$ref":
                return self._reference(value)
            case "type" | "required":
                return [*dict.fromkeys(as_list(value) or [value])]
            case "dependentRequired":
                return {name: [*dict.fromkeys(names)] for name, names in value.items()}
            case "enum":
                self._weights[-1] += len(value)
        return value

    def _pattern(self, written: str) -> str:
        pattern = patterns.read(written, self._budget)
        self._weights[-1] += pattern.weight
        return pattern.source

    def _reference(self, reference: str) -> str:
        base, _, fragment = reference.partition("#")
        target: Any = self._identified.get(base) if base else self._root
        if fragment.startswith("/"):
            target = resolve(f"#{fragment}", target)
        elif fragment:
            target = self._identified.get(f"#{fragment}")
        if not isinstance(target, dict | bool):
            raise _Unclear("it does not point into the schema")
        name = self._names.setdefault(id(target), len(self._targets))
        if name == len(self._targets):
            self._targets.append((target, reference[:300]))
        self._references[-1].append(name)
        return Schema.reference(name)

    @cached_property
    def _identified(self) -> dict[str, Any]:
        """The subschemas that have an `$id` or an `$anchor`."""
        found: dict[str, Any] = {}
        pending: list[Any] = [self._root]
        while pending:
            if isinstance(node := pending.pop(), dict):
                for keyword, lead in (("$id", ""), ("$anchor", "#")):
                    if isinstance(name := node.get(keyword), str):
                        found.setdefault(lead + name.removesuffix("#"), node)
                node = list(node.values())
            pending += as_list(node)
        return found


class _Unclear(Exception):
    """The message says why a keyword's value cannot be used."""
