"""Bytes to a validated request body, with errors that name the field."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.fields import Body
from tokenway.protocols.seen_items import SeenItems

B = TypeVar("B", bound=BaseModel)
_SLICE = 1 << 20
_CONTAINERS = (dict, list)
_LIST_LIMITS = {
    **dict.fromkeys(("messages", "input"), "max_messages"),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "allowed_token_ids"), "max_listed_ids"),
    "bad_words": "max_bad_words",
    **dict.fromkeys(("tools", "functions"), "max_tools"),
}
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class Mended(dict[str, Any]):
    """A body that held half a character, as where a tool's output was cut inside an emoji."""

    def __init__(self, fields: Json, steps: tuple[str | int, ...]) -> None:
        super().__init__(fields)
        self.steps = steps
        """The way to the first."""


def decode_json(data: bytes, limits: Limits) -> Any:
    """Each lone surrogate becomes U+FFFD. The guard relies on none getting through."""
    most = len(data) // 2  # With its comma or its closing bracket, a value takes two bytes.
    if most > min(limits.max_json_values, limits.max_json_fields):
        # Parsed, a value takes many times the bytes that it took to write, so count first.
        values, fields = _count(data, limits)
        check_limit(values, limits, "max_json_values", "body")
        check_limit(fields, limits, "max_json_fields", "body")
    try:
        return _parse(data)
    except ValueError as error:
        cause = str(error)
    if _SURROGATE.search(data) and b"\xff" not in data:
        try:
            return _mended(data)
        except ValueError as error:
            cause = str(error)
    raise _explain_syntax(data, cause)


def _parse(data: bytes) -> Any:
    return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")


def _mended(data: bytes) -> Any:
    """Read with two different replacements, the body differs just where the halves were."""
    # No UTF-8 has this byte. With escaped backslashes out of the way, each `\u` is an escape.
    data = data.replace(b"\\\\", b"\xff")

    def read(replacement: bytes) -> Any:
        # A function, so that the event loop gets its turns while there are many to replace.
        return _parse(_HALF_CHARACTER.sub(lambda _: replacement, data).replace(b"\xff", b"\\\\"))

    value = read(rb"\ufffd")
    return (
        Mended(value, _first_difference(value, read(rb"\ufffe"))) if type(value) is dict else value
    )


def _first_difference(value: Any, other: Any) -> tuple[str | int, ...]:
    if not isinstance(value, _CONTAINERS):
        return ()
    items = (side.items() if isinstance(side, dict) else enumerate(side) for side in (value, other))
    for (step, item), (other_step, other_item) in zip(*items, strict=False):
        if step != other_step:
            return (step,)
        if item != other_item:
            return (step, *_first_difference(item, other_item))
    return ()


def member(body: Json, name: str) -> Any:
    """A field that is a request of its own, and still knows if it was mended."""
    value = body.get(name)
    if isinstance(body, Mended) and body.steps[:1] == (name,) and isinstance(value, dict):
        return Mended(value, body.steps[1:])
    return value


def note_mended(raw: Any, schema: type[Body], adjustments: Adjustments) -> None:
    """Only a field's own name is reported: the keys below it are the client's text."""
    if isinstance(raw, Mended) and raw.steps:
        field = str(raw.steps[0]) if raw.steps[0] in schema.model_fields else "body"
        adjustments.add(field, f"`{_path(raw.steps)}` holds a lone surrogate, which is not text.")


def _explain_syntax(data: bytes, cause: str) -> InvalidRequest:
    if "recursion" in cause:
        return InvalidRequest("The JSON is nested too deeply (--max-json-depth).")
    with suppress(UnicodeDecodeError):
        if "\0" not in data.decode()[:2]:
            return InvalidRequest(f"The body is not valid JSON: {cause}.")
    return InvalidRequest("The body is not valid JSON: it is in another encoding than UTF-8.")


def _count(data: bytes, limits: Limits) -> tuple[int, int]:
    """At least the values and the fields, and exactly where either may be over its limit."""

    def count(text: bytes) -> tuple[int, int]:
        view = np.frombuffer(text, np.uint8)  # `bytes.count` takes ten times as long.
        objects, lists, commas, colons = (int(np.count_nonzero(view == c)) for c in b"{[,:")
        return objects + lists + commas, objects + lists + colons

    values, fields = count(data)
    if values <= limits.max_json_values and fields <= limits.max_json_fields:
        return values, fields
    counts = list(map(count, _outside_strings(data)))
    return sum(values for values, _ in counts), sum(fields for _, fields in counts)


def _outside_strings(data: bytes) -> Iterator[bytes]:
    is_inside, backslash = False, b""
    for start in range(0, len(data), _SLICE):
        text = (backslash + data[start : start + _SLICE]).replace(b"\\\\", b"")
        backslash = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        yield b"".join(pieces[is_inside::2])
        is_inside ^= len(pieces) % 2 == 0


def _path(steps: Sequence[str | int]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.removeprefix(".")


def _measure(value: Any) -> tuple[int, int, list[str]]:
    """Its depth, the values in it, and its calls' arguments, which are JSON inside strings."""
    depth, size, arguments, level = 0, 0, [], [value]
    while level:
        depth, containers, level = depth + 1, level, []
        for node in containers:
            size += len(node)
            if type(node) is dict:
                if type(text := node.get("arguments")) is str:
                    arguments.append(text)
                node = node.values()
            for item in node:
                if (kind := type(item)) is dict or kind is list:
                    level.append(item)
    return depth, size, arguments


def validate(schema: type[B], raw: Any, limits: Limits, seen: SeenItems | None = None) -> B:
    if not isinstance(raw, dict):
        raise InvalidRequest("The body must be a JSON object.")
    fields = 0
    for field, value in raw.items():
        if isinstance(value, _CONTAINERS):
            may_be_ids = issubclass(schema, Body) and field in schema.token_id_fields
            if field in _LIST_LIMITS and not may_be_ids:
                check_limit(len(value), limits, _LIST_LIMITS[field], field)
            depth, size, arguments = _measure(value)
            check_limit(1 + depth, limits, "max_json_depth", field)
            if not may_be_ids:
                fields += size
                if fields + sum(map(len, arguments)) > limits.max_json_fields:
                    fields += sum(
                        sum(map(text.count, (b",", b"{", b"[")))
                        for each in arguments
                        for text in _outside_strings(each.encode())
                    )
                check_limit(fields, limits, "max_json_fields", field)
    if (
        "sampling_params" in schema.model_fields
        and type(inner := raw.get("sampling_params")) is dict
    ):
        for field in _LIST_LIMITS.keys() & inner.keys():
            if isinstance(value := inner[field], _CONTAINERS):
                check_limit(len(value), limits, _LIST_LIMITS[field], f"sampling_params.{field}")
    # Clients send null for "not set".
    return _validated(schema, {k: value for k, value in raw.items() if value is not None}, seen)


def _validated(schema: type[B], fields: Json, seen: SeenItems | None) -> B:
    given = dict(fields)  # A protocol renames the others' fields in place.
    try:
        return schema.model_validate(given, context=seen)
    except ValidationError as error:
        refusal = _explain(error, given)
    # Lua and PHP have one value for an empty object and an empty list.
    name = refusal.param or ""
    field = schema.model_fields.get(name) if issubclass(schema, Body) else None
    if field and not field.is_required() and fields.get(name) in ([], {}):
        return _validated(schema, {k: value for k, value in fields.items() if k != name}, seen)
    raise refusal


def _explain(error: ValidationError, raw: Any) -> InvalidRequest:
    """Of a union's many complaints, the one that got furthest into the input is the real one."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:50]:
        steps, node = [], raw
        for step in fault["loc"]:  # It also holds the names of a union's members.
            if (
                step in node
                if isinstance(node, dict)
                else isinstance(step, int) and isinstance(node, list)
            ):
                steps.append(step)
                node = node[step]
        if fault["type"] == "missing":
            steps.append(fault["loc"][-1])
        is_specific = not fault["type"].endswith("_type")
        faults.append(((len(steps), is_specific), _path(steps), fault["msg"]))
    _, place, message = max(faults, key=lambda fault: fault[0])
    message = message.removeprefix("Value error, ").partition(" or instance of ")[0]
    return InvalidRequest(f"`{place}`: {message}", place)
