"""Random types as pydantic and zod write their schemas, each with valid values."""

import json
from datetime import date, datetime, timedelta
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

from pydantic import ConfigDict, Field, HttpUrl, NaiveDatetime, TypeAdapter, create_model

ZOD = json.loads((Path(__file__).parents[1] / "grammars" / "zod.json").read_text())
TEXTS = [
    *('She said "no".', "two\nlines", "if age < 18", "C:\\temp", "Use <think> and </think>."),
    *("<b>x</b>", "é 鱻 😀", "a\tb", "it's", "x", "{[,]}", "<tool_call>"),
]
KEYS = ["nick name", "nickname", "é", "a.b", "x-1", "titles"]
NAMES = ["name", "title", "description", "n", "default", "größe"]
ID = "123e4567-e89b-42d3-a456-426614174000"
SAFE = {"minimum": 1 - 2**53, "maximum": 2**53 - 1}


class Kind(NamedTuple):
    type: Any
    """An annotation, or zod's schema."""
    values: list


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


PYDANTIC = [
    Kind(str, [*TEXTS, ""]),
    Kind(limited(str, max_length=200), TEXTS),
    Kind(limited(str, min_length=1, max_length=26), TEXTS),
    Kind(limited(str, pattern=r"^.{1,50}$"), [text for text in TEXTS if "\n" not in text]),
    Kind(limited(str, pattern=r"^\S+$"), ['"q"', "a<b", "C:\\temp"]),
    Kind(limited(str, pattern=r"^[a-zé]{2,4}-\d+$"), ["ab-1", "été-007"]),
    Kind(limited(str, pattern=r"\d"), ['a "1"\nb', "7"]),
    Kind(float, [0, -2.5, 6.02e23]),
    Kind(limited(float, ge=0), [1.6e-19, 5.97e24, 0, 12.5]),
    Kind(limited(float, gt=0, le=1), [3e-05, 0.25, 1]),
    Kind(limited(int, ge=0, le=2**64 - 1), [0, 2**63 - 1, 2**64 - 1]),
    Kind(limited(int, gt=-12, lt=250), [-11, 0, 249]),
    Kind(limited(int, ge=7), [7, 10**20]),
    Kind(limited(int, multiple_of=15), [-45, 0, 1005]),
    Kind(bool, [True, False]),
    Kind(Literal["a", "b c", "<think>", 'q"'], ["a", "b c", "<think>", 'q"']),
    Kind(Literal[1, 2**63 - 1], [1, 2**63 - 1]),
    Kind(date, ["2024-02-29"]),
    Kind(datetime, ["2024-02-29T10:00:00.5+01:00"]),
    Kind(NaiveDatetime, ["2024-02-29T10:00:00"]),
    Kind(timedelta, ["PT1.5S", "-P1Y2D"]),
    Kind(UUID, [ID]),
    Kind(HttpUrl, ["https://a.org/b%20c?d=e#f", "http://[::1]:80/"]),
    Kind(IPv6Address, ["::1", "::ffff:10.0.0.1"]),
    Kind(set[int], [[4, 9]]),
    Kind(set[Literal["a", "b"]], [["b", "a"], ["a"]]),
]
ZOD_KINDS = [
    Kind({"type": "string", "minLength": 1, "maxLength": 80}, TEXTS),
    Kind({"type": "string", "pattern": "^[^,]+$"}, ['a "b"\n<c>']),
    Kind({"type": "integer", **SAFE}, [0, 2**53 - 1, 1 - 2**53]),
    Kind({"type": "number", "exclusiveMinimum": 0}, [1e-300, 7]),
    Kind(ZOD["email"], ["o'hara+a@c.org"]),
    Kind(ZOD["url"], ["mailto:a@b.org"]),
    Kind(ZOD["uuid"], [ID]),
    Kind(ZOD["datetime"], ["2024-02-29T10:00:00Z"]),
    Kind(ZOD["duration"], ["P1DT2H", "P3W"]),
    Kind(ZOD["slug"], ["a-b"]),
    Kind(ZOD["password"], ['a"b<c\\dG1']),
    Kind(ZOD["cents"], [19.99, 1e21]),
    Kind(ZOD["fives"], [0, 35]),
    Kind(ZOD["record of a regex"], [{"de": 'a "b"'}]),
    Kind(ZOD["record of non-empty keys"], [dict.fromkeys(KEYS, "v")]),
    Kind(ZOD["partial record"], [{"b": "v"}]),
    Kind(ZOD["discriminated union"], [{"k": "a"}]),
]


def _fields(rng, make, depth):
    """Each with its kind, and whether it is required. The last always is."""
    names = rng.sample(NAMES, rng.randint(1, 3))
    return {name: (make(rng, depth - 1), name == names[-1] or rng.random() < 0.5) for name in names}


def _objects(rng, fields, is_open):
    def one():
        chosen = {name: kind for name, (kind, must) in fields.items() if must or rng.random() < 0.6}
        further = {rng.choice(KEYS): "more"} if is_open else {}
        return {name: rng.choice(kind.values) for name, kind in chosen.items()} | further

    return [one() for _ in range(3)]


def _model(rng, depth, **more):
    fields, is_open = _fields(rng, _annotation, depth), rng.random() < 0.3
    declared = {name: (kind.type, ... if must else None) for name, (kind, must) in fields.items()}
    config = ConfigDict(extra="allow" if is_open else rng.choice(["ignore", "forbid"]))
    model = create_model(f"M{rng.getrandbits(32)}", __config__=config, **more, **declared)
    return Kind(model, _objects(rng, fields, is_open))


def _annotation(rng, depth):
    if depth <= 0 or (shape := rng.randrange(9)) > 5:
        return rng.choice(PYDANTIC)
    if shape == 0:
        return _model(rng, depth)
    if shape == 1:
        kinds = {tag: _model(rng, depth, kind=(Literal[tag], tag)) for tag in ("cat", "dog")}
        union = limited(kinds["cat"].type | kinds["dog"].type, discriminator="kind")
        return Kind(union, [{"kind": tag} | kind.values[0] for tag, kind in kinds.items()])
    inner = _annotation(rng, depth - 1)
    some = rng.choices(inner.values, k=2)
    return [
        Kind(inner.type | None, [*inner.values, None]),
        Kind(limited(list[inner.type], max_length=3), [some, some[:1]]),
        Kind(dict[str, inner.type], [dict(zip(rng.sample(KEYS, 2), some, strict=True))]),
        Kind(tuple[bool, inner.type], [[True, some[0]]]),
    ][shape - 2]


def _zod_object(rng, depth):
    fields, is_open = _fields(rng, _zod, depth), rng.random() < 0.3
    schema = {
        "type": "object",
        "properties": {name: kind.type for name, (kind, _) in fields.items()},
        "required": [name for name, (_, must) in fields.items() if must],
        "additionalProperties": {} if is_open else False,
    }
    return Kind(schema, _objects(rng, fields, is_open))


def _zod(rng, depth):
    if depth <= 0 or (shape := rng.randrange(6)) > 2:
        return rng.choice(ZOD_KINDS)
    if shape == 0:
        return _zod_object(rng, depth)
    inner = _zod(rng, depth - 1)
    if shape == 1:
        return Kind({"anyOf": [inner.type, {"type": "null"}]}, [*inner.values, None])
    return Kind({"type": "array", "minItems": 1, "items": inner.type}, [inner.values[:2]])


def random_object(rng):
    """A schema, and values that are valid under it."""
    if rng.random() < 0.35:
        return _zod_object(rng, 3)
    model, values = _model(rng, 3)
    for value in values:
        TypeAdapter(model).validate_python(value)
    return Kind(model.model_json_schema(), values)
