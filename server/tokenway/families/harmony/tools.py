"""Tools as the TypeScript-like declarations that gpt-oss was trained on.

    // Get the weather.
    type get_weather = (_: {
    unit?: "celsius" | "fahrenheit", // default: celsius
    }) => any;

The oddities, such as unescaped strings and a description printed twice, are the reference's.
"""

import json
from collections.abc import Iterable
from typing import Any

from tokenway.core.conversation import Json, Tool
from tokenway.grammars.lookup import as_list, as_object


def namespace(tools: Iterable[Tool]) -> str:
    return f"namespace functions {{\n\n{''.join(map(_function, tools))}}} // namespace functions"


def _function(tool: Tool) -> str:
    lines = tool.definition.get("description", "").replace("\r\n", "\n").split("\n")
    comment = "".join(f"// {line}\n" for line in (lines if lines[-1] else lines[:-1]))
    argument = "" if tool.parameters is None else f"_: {_type(tool.parameters, '')}"
    return f"{comment}type {tool.name} = ({argument}) => any;\n\n"


def _string(schema: Json, key: str) -> str | None:
    value = schema.get(key)
    return value if isinstance(value, str) else None


def _type(value: Any, indent: str) -> str:
    schema = as_object(value)
    if isinstance(schema.get("oneOf"), list):
        return "".join(
            f"\n{_variant(variant, indent, _string(variant, 'description'), bare_enums=False)}"
            for variant in map(as_object, schema["oneOf"])
        )
    kind = schema.get("type")
    if names := [name for name in as_list(kind) if isinstance(name, str)]:
        return " | ".join("number" if name == "integer" else name for name in names)
    match kind:
        case "object":
            return _object(schema, indent)
        case "string":
            choices = [f'"{c}"' for c in as_list(schema.get("enum")) if isinstance(c, str)]
            return " | ".join(choices) or "string"
        case "integer" | "number":
            return "number"
        case "boolean":
            return "boolean"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    return "any"


def _nullable_type(schema: Json, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: Json, bare_enums: bool = True) -> str:
    value = schema["default"]
    if isinstance(value, str) and not as_list(schema.get("enum")):
        return f'default: "{value}"'
    if isinstance(value, str) and bare_enums:
        return f"default: {value}"
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _variant(schema: Json, indent: str, description: str | None, bare_enums: bool = True) -> str:
    notes = [] if description is None else [description]
    if "default" in schema:
        notes.append(_default(schema, bare_enums))
    comment = f" // {' '.join(notes)}" if notes else ""
    return f"{indent} | {_nullable_type(schema, indent + '   ')}{comment}"


def _object(schema: Json, indent: str) -> str:
    description = _string(schema, "description")
    required = as_list(schema.get("required"))
    properties = "".join(
        _property(name if name in required else f"{name}?", as_object(value), indent)
        for name, value in as_object(schema.get("properties")).items()
    )
    comment = "" if description is None else f"{indent}// {description}\n"
    return f"{comment}{{\n{properties}{indent}}}"


def _property(label: str, schema: Json, indent: str) -> str:
    title, description = _string(schema, "title"), _string(schema, "description")
    lines = [] if title is None else [f"// {title}", "//"]
    if description is not None and "oneOf" not in schema:
        lines.append(f"// {description}")
    if examples := as_list(schema.get("examples")):
        lines += ["// Examples:", *(f'// - "{e}"' for e in examples if isinstance(e, str))]
    if isinstance(schema.get("oneOf"), list):
        lines += _union_lines(label, schema, indent)
    else:
        default = f" // {_default(schema)}" if "default" in schema else ""
        lines.append(f"{label}: {_nullable_type(schema, indent + '    ')},{default}")
    return "".join(f"{indent}{line}\n" for line in lines)


def _union_lines(label: str, schema: Json, indent: str) -> list[str]:
    variants = [as_object(variant) for variant in schema["oneOf"]]
    description = _string(schema, "description")
    own = [_string(variant, "description") for variant in variants]
    lines = [] if description is None or own[:1] == [description] else [f"// {description}"]
    if "default" in schema:
        lines.append(f"// {_default(schema)}")
    lines.append(f"{label}:")
    for place, (variant, note) in enumerate(zip(variants, own, strict=True)):
        is_repeat = description is not None and (place == 0 or note == description)
        lines.append(_variant(variant, indent, None if is_repeat else note).removeprefix(indent))
    return [*lines, ","]
