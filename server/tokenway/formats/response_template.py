"""Declarations from the `response_template` of a tokenizer's config (version 1, of transformers).

That marks regions with texts or regular expressions. Each expression is replaced by the plainest
text that it matches, with a placeholder for each named group. What cannot be put so gives no guess.
"""

import json
import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from tokenway.core.conversation import Json
from tokenway.grammars.lookup import as_object

THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SOURCE = re.compile(r"\{([\w.]+)\}")


def reasoning_guesses(spec: Any, stops: list[str]) -> list[Json]:
    return _or_none(_reasoning_guesses(spec, stops))


def call_guesses(spec: Any, stops: list[str]) -> list[Json]:
    return _or_none(_call_guesses(spec, stops))


def _or_none(guesses: Iterator[Json]) -> list[Json]:
    """A response_template is anybody's JSON, and may have any other form than it should."""
    try:
        return list(guesses)
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def _example(expression: str, slots: dict[str, str]) -> str:
    """`slots` gives the placeholders for groups. Raises `ValueError` for what is no fixed text."""
    try:
        tree = _parser.parse(expression)
    except re.error as error:
        raise ValueError(str(error)) from None
    names = {number: name for name, number in tree.state.groupdict.items()}

    def write(nodes: Any) -> str:
        return "".join(one(str(kind), value) for kind, value in nodes)

    def one(kind: str, value: Any) -> str:
        if kind == "LITERAL":
            return chr(value)
        if kind == "SUBPATTERN":
            return slots.get(names.get(value[0], "")) or write(value[-1])
        if kind == "BRANCH":
            return write(value[1][0])
        if kind.endswith("_REPEAT"):
            fewest, most, body = value
            if fewest or most != 1:
                return str(write(body) * fewest) if fewest else ""
            return write(body).strip()  # An optional tag is one that the format has.
        if kind == "IN" and str(value[0][1]) == "CATEGORY_SPACE":
            return " "
        if kind in ("AT", "ASSERT", "ASSERT_NOT"):
            return ""
        raise ValueError(f"{expression} is no fixed text")

    return write(tree)


def _mark(field: Json, side: str, stops: list[str], slots: dict[str, str] | None = None) -> str:
    """A region's `open` or `close`, as far as a parser sees it."""
    if side in field:
        text = field[side][0] if isinstance(field[side], list) else field[side]
    else:
        text = _example(field.get(f"{side}_pattern", ""), slots or {})
    for stop in stops:
        text = text.partition(stop)[0]
    return str(text)


def _reasoning_guesses(spec: Json, stops: list[str]) -> Iterator[Json]:
    fields = spec["fields"]
    answer = fields.get("content", {})
    found = {"answer": f"{_mark(answer, 'open', stops)}{{content}}{_mark(answer, 'close', stops)}"}
    for thought in (fields[name] for name in THOUGHT_FIELDS if name in fields):
        opening, closing = (_mark(thought, side, stops) for side in ("open", "close"))
        # A pattern may leave the opening tag to the prompt.
        found["thought"] = f"{opening or closing.replace('/', '')}{{reasoning}}{closing}"
    if found != {"answer": "{content}"}:
        yield found


def _call_guesses(spec: Json, stops: list[str]) -> Iterator[Json]:
    if not (field := spec["fields"].get("tool_calls")):
        return
    function = as_object(field.get("transform")).get("function", "{content}")
    if isinstance(function, str):
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    name, arguments = (_SOURCE.sub(r"\1", function[key]) for key in ("name", "arguments"))
    opening, closing = (_mark(field, side, stops, {name: "{name}"}) for side in ("open", "close"))
    kind, options = field.get("content"), field.get("content_args", {})
    literal = {"shape": "literal", "argument_separator": ","}
    if kind == "python-call-list":
        block = {"block": f"{opening}[{{calls}}]{closing}", "separator": ", "}
        yield literal | block | {"call": "{name}({arguments})", "argument": "{key}={value}"}
    elif kind == "xml-inline":
        yield {"call": f"{opening}{{arguments}}{closing}", **_tagged(options)}
    elif kind == "json" and "{name}" not in opening:
        keys = (json.dumps(source.removeprefix("content.")) for source in (name, arguments))
        call = '{{{}: "{{name}}", {}: {{arguments}}}}'.format(*keys)
        if field.get("transform_each"):
            block = {"block": f"{opening}[{{calls}}]{closing}", "separator": ", "}
            yield {"shape": "json-array", "call": call, **block}
        yield {"shape": "json-object", "call": opening + call + closing}
    elif kind == "json" and options.get("unquoted_keys"):
        string = "{value}".join(next(iter(options.get("string_delims", ())), ()))
        call = f"{opening}{{{{arguments}}}}{closing}"
        yield literal | {"call": call, "argument": "{key}:{value}", "string": string}
    elif kind == "json":
        for shape in ("json-object", "name-then-json"):
            yield {"shape": shape, "call": f"{opening}{{arguments}}{closing}"}


def _tagged(options: Json) -> Json:
    pattern, slots = options["tag_pattern"], {"key": "{key}", "value": "{value}"}
    fields: Json = {"shape": "tagged"}
    if by := options.get("value_parser_by"):
        slots[by["group"]] = "{type}"
        parsers = {label: parser.get("name", "text") for label, parser in by["parsers"].items()}
        types = {"string" if name == "text" else "other": label for label, name in parsers.items()}
        fields["types"] = types
    # White space that a value is stripped of is the line break that such formats put there.
    pattern = re.sub(r"\\s\*(?=\(\?P<value>)|(?<=\?\))\\s\*", r"\\n", pattern)
    return fields | {"argument": _example(pattern, slots)}
