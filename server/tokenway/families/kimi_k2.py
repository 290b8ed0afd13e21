"""Kimi K2's calls, and what its templates expect of their caller.

    <|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Paris"}

A call's name is written only as a part of its id. From K2.5 on, tools are declared in TypeScript,
which Moonshot's tokenizer class makes and hands to the template.
"""

import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tokenway.core.conversation import Conversation, Json, Message, ToolCall
from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.templates.jinja import Convention
from tokenway.tokens.vocabulary import Vocabulary

CALLS = call_parser(
    CallFormat(
        shape="name-then-json",
        block="<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
        call="<|tool_call_begin|>functions.{name}:{index}"
        "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        hint="<|im_system|>tool_declare<|im_middle|>",
    )
)

_ARGUMENTS = "<|tool_call_argument_begin|>"

_STEP = "  "
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_TYPE_LIST = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_ENUM_VALUES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


class NumberedCallIds(Convention):
    finding = ("past call ids", "functions.NAME:N")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return _ARGUMENTS in source and _ARGUMENTS in vocabulary

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        renamed: list[Message] = []
        # Some clients give every call the same id. Its results then follow the order of the calls.
        new_ids: dict[str | None, deque[str]] = {}
        count = 0
        for message in messages:
            if message.calls:
                calls = _numbered(message.calls, count)
                count += len(calls)
                new_ids |= {call.id: deque() for call in message.calls}
                for old, new in zip(message.calls, calls, strict=True):
                    new_ids[old.id].append(new.id)
                message = replace(message, calls=calls)
            elif ids := new_ids.get(message.call_id):
                message = replace(message, call_id=ids.popleft() if len(ids) > 1 else ids[0])
            renamed.append(message)
        return renamed


def _has_own_id(call: ToolCall) -> bool:
    head, _, number = call.id.rpartition(":")
    return head == f"functions.{call.name}" and number.isascii() and number.isdigit()


def _numbered(calls: tuple[ToolCall, ...], first: int) -> tuple[ToolCall, ...]:
    """Ids that the model could have written stay, whatever their numbers."""
    if all(map(_has_own_id, calls)) and len({call.id for call in calls}) == len(calls):
        return calls
    return tuple(
        replace(call, id=f"functions.{call.name}:{number}")
        for number, call in enumerate(calls, first)
    )


class TypeScriptTools(Convention):
    finding = ("tool declarations", "TypeScript, or JSON for a schema that it cannot express")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return "tools_ts_str" in source

    def variables(self, conversation: Conversation) -> Json:
        if not conversation.tools:
            return {}
        functions = [_with_sorted_keys(tool.definition) for tool in conversation.tools]
        variables: Json = {"tools": [{"function": f, "type": "function"} for f in functions]}
        with suppress(_Inexpressible):  # The template then writes JSON, as it does for Moonshot.
            variables["tools_ts_str"] = _declarations(functions)
        return variables


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value


class _Inexpressible(Exception):
    """A schema that Moonshot's converter refuses."""


class _Field(NamedTuple):
    is_optional: bool
    text: str


def _declarations(functions: Sequence[Json]) -> str:
    """Tools in the TypeScript that Kimi K2.5 was trained on. The fixed text is Moonshot's.

    The functions' keys are sorted, at every depth.

        # Tools

        ## functions
        namespace functions {
        // Get the weather.
        type get_weather = (_: {
          // The city.
          city: string,
          // Default: "celsius"
          unit?: "celsius" | "fahrenheit"
        }) => any;
        }

    It follows Moonshot's `tool_declaration_ts.py`, in its oddities too: `True` and `None` are
    spelled as in Python, strings are not escaped, and a reference must come after its `$defs`.
    """
    body = "".join(f"{_Function().declare(function)}\n" for function in functions)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{body}}}\n"


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise _Inexpressible
    return value


def _description(schema: Json, indent: str) -> str:
    if not (text := schema.get("description")):
        return ""
    lines = _expect(text, str).split("\n")
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _comments(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    kind = schema.get("type")
    is_plain = isinstance(kind, str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    keys = _LIMITS.get(str(kind), ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _description(schema, indent) + (f"{indent}// {limits}\n" if limits else "")


def _default(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict) or (value := schema.get("default")) is None:
        return ""
    text = value if isinstance(value, int | float) else json.dumps(value, ensure_ascii=False)
    return f"{indent}// Default: {text}\n"


def _braces(lines: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else "{}"


def _enum(schema: Json) -> str:
    kind = schema.get("type")
    if isinstance(kind, list):
        if not (len(kind) == 1 or (len(kind) == 2 and "null" in kind)):
            raise _Inexpressible
        kind = kind[-1] if kind[0] == "null" else kind[0]
    values = _expect(schema["enum"], list)
    allowed = _ENUM_VALUES.get(str(kind), object)
    if not all(value is None or isinstance(value, allowed) for value in values):
        raise _Inexpressible
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


class _Function:
    def __init__(self) -> None:
        self._definitions: Json = {}
        self._refers_to_root = False

    def declare(self, function: Json) -> str:
        schema = _expect(function.get("parameters") or {}, dict)
        argument, interfaces = self._object(schema, ""), ""
        if self._refers_to_root:
            fields = [field.text for field in self._fields(schema, _STEP)]
            argument, interfaces = "parameters", f"interface parameters {_braces(fields, '')}\n"
        for name, definition in list(self._definitions.items()):
            comment = _description(_expect(definition, dict), "")
            interfaces += f"{comment}interface {name} {self._type(definition, '')}\n"
        signature = f"type {function['name']} = (_: {argument}) => any;"
        return interfaces + _description(function, "") + signature

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        if not _expect(schema, dict):
            return "any"
        if "$ref" in schema:
            return self._reference(_expect(schema["$ref"], str))
        if "anyOf" in schema:
            return " | ".join(self._type(one, indent) for one in _expect(schema["anyOf"], list))
        if "enum" in schema:
            return _enum(schema)
        match schema.get("type"):
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or True, indent)
            case "integer":
                return "number"
            case str(kind):
                return kind
            case list(kinds) if all(str(kind) in _IN_TYPE_LIST for kind in kinds):
                return " | ".join(_IN_TYPE_LIST[kind] for kind in kinds)
        raise _Inexpressible

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return "parameters"
        name = target.rpartition("/")[2]
        if not target.startswith("#/$defs/") or name not in self._definitions:
            raise _Inexpressible
        return name

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _STEP
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self._definitions |= _expect(schema.get("$defs") or {}, dict)
        inner, others = indent + _STEP, []
        if (extra := schema.get("additionalProperties")) is not None:
            kind = "never" if extra is False else self._type(extra, inner)
            others.append(f"{inner}[k: string]: {kind}")
        fields = sorted(self._fields(schema, inner), key=lambda field: field.is_optional)
        return _braces([*(field.text for field in fields), *others], indent)

    def _fields(self, schema: Json, indent: str) -> list[_Field]:
        if "properties" not in schema:
            return []
        required = set(map(str, _expect(schema.get("required", []), list)))
        fields = []
        for name, field in _expect(schema["properties"], dict).items():
            is_optional = str(name) not in required
            comments = _comments(field, indent) + _default(field, indent)
            label = f"{indent}{name}{'?' if is_optional else ''}"
            fields.append(_Field(is_optional, f"{comments}{label}: {self._type(field, indent)}"))
        return fields
