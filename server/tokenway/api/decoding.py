"""Bytes to a validated request body, with errors that name the field."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from tokenway.errors import InvalidRequest
from tokenway.pipeline.checks import check_limit
from tokenway.settings import Limits
from tokenway.tokens.marks import SURROGATE

B = TypeVar("B", bound=BaseModel)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_CONTAINERS = (dict, list)
_LIST_LIMITS = {"messages": "max_messages", "input": "max_messages", "tools": "max_tools"}


def decode_json(data: bytes, limits: Limits) -> Any:
    """Refuses lone surrogates, which the guard relies on."""
    _check_size(data, limits)
    try:
        return from_json(
            data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys"
        )
    except ValueError as error:
        with suppress(ValueError, RecursionError):
            if place := _find_surrogate(json.loads(data), ()):
                raise InvalidRequest(
                    f"`{place}` holds a lone surrogate, which is not text.", place
                ) from None
        if "recursion" in str(error):
            raise InvalidRequest("The JSON is nested too deeply (--max-json-depth).") from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None


def _check_size(data: bytes, limits: Limits) -> None:
    """Parsed, a value takes many times the bytes that it took to write, so count first."""

    def values(text: bytes) -> int:
        return sum(map(text.count, (b",", b"{", b"[")))

    most = limits.max_json_values
    if len(data) > most and values(data) > most:
        # Commas inside strings do not count. With more strings than that, the rest hardly matters.
        check_limit(
            values(_STRING.sub(b"", data, count=most // 8)), limits, "max_json_values", "body"
        )


def _path(steps: Sequence[str | int]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return SURROGATE.sub("\ufffd", path.removeprefix("."))


def _find_surrogate(value: Any, steps: tuple[str | int, ...]) -> str | None:
    if isinstance(value, str):
        return _path(steps) if SURROGATE.search(value) else None
    if isinstance(value, _CONTAINERS):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if place := _find_surrogate(step, (*steps, step)) or _find_surrogate(
                item, (*steps, step)
            ):
                return place
    return None


def _depth(value: Any) -> int:
    depth, level = 0, [value] if isinstance(value, _CONTAINERS) else []
    while level:
        depth += 1
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) in _CONTAINERS
        ]
    return depth


def validate(schema: type[B], raw: Any, limits: Limits) -> B:
    if not isinstance(raw, dict):
        raise InvalidRequest("The body must be a JSON object.")
    for field, value in raw.items():
        if isinstance(value, _CONTAINERS):
            if field in _LIST_LIMITS:
                check_limit(len(value), limits, _LIST_LIMITS[field], field)
            check_limit(1 + _depth(value), limits, "max_json_depth", field)
    # Clients send null for "not set".
    given = {key: value for key, value in raw.items() if value is not None}
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise _explain(error, given) from None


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
    return InvalidRequest(f"`{place}`: {message.removeprefix('Value error, ')}", place)
