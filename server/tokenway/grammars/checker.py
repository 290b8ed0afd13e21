"""Says why a JSON text does not fit a schema, with the library jsonschema-rs.

Some schemas can take any time to check, and the library cannot be interrupted. So this is also a
program, for a process of its own. It imports nothing of tokenway, to start quickly.
"""

import json
import math
import re
import resource
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jsonschema_rs

_MOST_MEMORY = 1 << 30
_LONGEST_MESSAGE = 200


def fault_in(text: str, schema: Any, formats: dict[str, str]) -> str | None:
    """`formats` has a regex for each format that is not to be read as the library would."""
    try:
        value = json.loads(
            text, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_distinct
        )
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        return "a string has half a character"
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"
    validator = jsonschema_rs.Draft202012Validator(
        schema,
        formats={name: _whole_match(source) for name, source in formats.items()},
        validate_formats=True,
        mask="the value",
        offline=True,
    )
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return _describe(error)
    except ValueError:
        return "it is nested too deeply to check"
    return None


def _whole_match(source: str) -> Any:
    return lambda text: re.fullmatch(source, text) is not None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return found


def _describe(error: Any) -> str:
    """Of a union, it names what the nearest branch lacks: pydantic makes one of every `None`."""
    place = "/".join(["#", *map(str, error.instance_path)])[:_LONGEST_MESSAGE]
    keyword = error.schema_path[-1]
    if error.kind.name == "falseSchema":
        if keyword == "additionalProperties":
            return f"`{keyword}` fails at {place}: the object may have no key"
        keyword = "false"
    branches = getattr(error.kind, "context", ())
    others = ("type", "const", "enum")
    near = [own for own in branches if own and all(each.kind.name not in others for each in own)]
    if near and all(branches):
        return f"`{keyword}` fails at {place}, where {_describe(min(near, key=len)[0])}"
    return f"`{keyword}` fails at {place}: {error.message[:_LONGEST_MESSAGE]}"


def _compile(pattern: str, *, backtracking: bool) -> jsonschema_rs.Validator:
    options = jsonschema_rs.FancyRegexOptions() if backtracking else jsonschema_rs.RegexOptions()
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=options)


@lru_cache(1024)
def reads(pattern: str, *, backtracking: bool) -> bool:
    try:
        _compile(pattern, backtracking=backtracking)
    except ValueError:
        return False
    return True


_compile_recent = lru_cache(8)(_compile)


def matches(pattern: str, text: str) -> bool:
    """For a pattern that is read without backtracking."""
    return _compile_recent(pattern, backtracking=False).is_valid(text)


def main(seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    print(json.dumps(fault_in(*json.load(sys.stdin))))


if __name__ == "__main__":
    main(int(sys.argv[1]))
