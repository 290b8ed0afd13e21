"""What zod and pydantic write is enforced in full. `zod.json` has the output of zod 4.6."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, AnyUrl, Field, HttpUrl, SecretStr, TypeAdapter

from tests.support.requests import schema_format, user
from tests.support.typed_values import ZOD
from tests.support.walks import LIBRARIES, assert_valid_or_caught, start, succeeds, takes, walk
from tokenway.config.limits import Limits

UUID = "123e4567-e89b-42d3-a456-426614174000"
OLDER_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"


def of(annotation):
    return TypeAdapter(annotation).json_schema()


CASES = {
    "email": (ZOD["email"], ["a.b@c.org"], ["a..b@c.org", "a@b"]),
    "older email": (
        {"format": "email", "pattern": OLDER_EMAIL},
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org"],
    ),
    "url": (ZOD["url"], ["https://a.org:80/b%20c?d=e#f", "mailto:a@b.org"], ["a.org", "x:%z"]),
    "uuid": (ZOD["uuid"], [UUID], [UUID.replace("-4", "-0")]),
    "datetime": (ZOD["datetime"], ["2024-02-29T10:00:00Z"], ["2023-02-29T10:00:00Z"]),
    "date": (ZOD["date"], ["2024-12-31"], ["2024-11-31"]),
    "duration": (ZOD["duration"], ["P1DT2H", "P3W"], ["P", "P1DT"]),
    "cidr": (ZOD["cidr"], ["10.0.0.0/8"], ["10.0.0.0"]),
    "base64": (ZOD["base64"], ["YQ=="], ["YQ="]),
    "slug": (ZOD["slug"], ["a-b", "ab-" * 13 + "c"], ["ab", "a--b", "a" * 41]),
    "password": (ZOD["password"], ["abcdefG1"], ["abcdefg1", "abcdeG1"]),
    "record": (ZOD["record"], [{"a": 1, "b c": 2}], [{"a": "x"}]),
    "record of an enum": (ZOD["record of an enum"], [{"a": "", "b": ""}], [{"a": ""}]),
    "partial record": (ZOD["partial record"], [{"b": ""}, {}], [{"c": ""}]),
    "record of a regex": (ZOD["record of a regex"], [{"de": "", "fr": ""}], [{"deu": ""}]),
    "non-empty keys": (ZOD["record of non-empty keys"], [{"a b": ""}], [{"": ""}]),
    "cents": (ZOD["cents"], [0, 12.5, 19.99], [0.125, -1]),
    "fives": (ZOD["fives"], [0, 35, 100], [7, 105]),
    "union": (ZOD["discriminated union"], [{"k": "a"}], [{"k": "b"}]),
    "optional items": (ZOD["optional items (zod 3)"], [{"a": ["x"]}], [{"a": [1]}]),
    "HttpUrl": (of(HttpUrl), ["https://a.org/" + "b/" * 200], ["a.org", "https://" + "b" * 2083]),
    "AnyUrl": (of(AnyUrl), ["s3://a/b"], [""]),
    "UUID4": (of(UUID4), [UUID], [UUID.replace("-4", "-1")]),
    "Path and SecretStr": (of(tuple[Path, SecretStr]), [["/a b", "c"]], [["a"]]),
    "Decimal": ({"type": "string", "pattern": DECIMAL}, ["-1.5"], ["-", ""]),
    "pattern and length": (
        of(Annotated[str, Field(pattern="^#[a-z]+$", max_length=4)]),
        ["#abc"],
        ["#abcd"],
    ),
    "quarter hours": (
        of(Annotated[int, Field(multiple_of=15, ge=0, le=1200)]),
        [45, 1005],
        [20, -15],
    ),
    "set": (of(set[Literal["a", "b", "c"]]), [[], ["c", "a"]], [["a", "a"]]),
    "enum keys": (of(dict[Enum("Side", {"l": "l", "r": "r"}), int]), [{"r": 1}], [{"x": 1}]),
    "pattern keys": (
        of(dict[Annotated[str, Field(pattern="^a+$")], int]),
        [{"aa": 1}],
        [{"a": ""}],
    ),
    "extensions": (
        {"properties": {"id": {"type": "null"}}, "patternProperties": {"^x-": {"type": "integer"}}},
        [{"id": None, "x-a": 1}],
        [{"id": None, "x-a": "b"}],
    ),
    "enum and pattern": ({"enum": ["ab", "b"], "pattern": "^a"}, ["ab"], ["b"]),
}


IN_THE_GRAMMAR = (
    *("uuid", "datetime", "date", "cidr", "base64", "record", "record of an enum"),
    *("partial record", "record of a regex", "fives", "union", "optional items", "UUID4"),
    *("Path and SecretStr", "pattern and length", "quarter hours", "set", "enum keys"),
    *("pattern keys", "extensions", "enum and pattern", "email"),
)
"""The others need the check for some of their bad values."""


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_an_ordinary_schema_is_enforced_in_full(masks, case):
    schema, good, bad = CASES[case]
    fields, passes = schema_format(schema), takes if case in IN_THE_GRAMMAR else succeeds
    assert [succeeds(masks, "llama", json.dumps(value), **fields) for value in good] == [
        True
    ] * len(good)
    assert [value for value in bad if passes(masks, "llama", json.dumps(value), **fields)] == []
    outcome = walk(masks, "llama", 0, **fields)
    assert_valid_or_caught(outcome, outcome.answer.content, schema)


def test_all_of_zod_together_is_within_the_limits():
    assert start("llama", **schema_format({"properties": ZOD}))[1].size < Limits().max_schema_size


def test_every_protocol_takes_them_for_an_answer_and_for_a_strict_tool(gateway):
    client = gateway("qwen", "{}", strict=True)
    schema = {"type": "object", "properties": {"a": of(HttpUrl), "b": ZOD["record"]}}
    wanted, strict = {"type": "json_schema", "schema": schema}, {"name": "f", "strict": True}
    said = {"messages": [user("Hi")], "max_tokens": 9}
    client.chat(**schema_format(schema))
    client.ok("/v1/completions", prompt="Hi", **schema_format(schema))
    client.ok("/v1/messages", **said, output_config={"format": wanted})
    client.ok("/v1/messages", **said, tools=[strict | {"input_schema": schema}])
    client.ok("/v1/responses", input="Hi", text={"format": wanted | {"name": "a"}})
    client.ok(
        "/v1/responses", input="Hi", tools=[strict | {"type": "function", "parameters": schema}]
    )
    assert [request.grammar is not None for request in client.engine.requests] == [True] * 6
