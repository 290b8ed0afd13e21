"""Odd and random schemas: no valid value is forbidden, and no invalid one is delivered."""

import json
import random
import re
from contextlib import contextmanager
from itertools import permutations

import jsonschema
import pytest

import tokenway
from tests.support.requests import schema_format, tool
from tests.support.walks import (
    LIBRARIES,
    LlguidanceMasks,
    VllmMasks,
    assert_valid_or_caught,
    deliver,
    takes,
    walk,
)
from tokenway.engines import xgrammar
from tokenway.grammars import regex
from tokenway.grammars.schema import FORMATS

NAMES = ["a", "b", "ab", "é", "x y"]
VALUES = [None, True, 0, 1, 2.5, -7, "", "a", 'q"\\', "long text", [], [1], {"a": 1}]
BOUNDS = [-100, -1.5, -1, 0, 0.001, 0.5, 1, 3, 99.99, 1000, 2**53 - 1, 1e308]
PATTERNS = [
    *("^[a-z]{2,5}$", r"^\d{3}-\d+$", "^(ab|c)*$", "x", r"^a|\.$", r'^["\\]+$', "^<[a-z]+>$"),
    *(
        r"^[^,]{1,300}$",
        r"^\w+(\.\w+)?$",
        r"^(?<year>\d\d)$",
        "",
        "^$",
        "^é+\n$",
        r"^[\s\S]*$",
        "^[a-zé ]{1,200}$",
    ),
]
KEYS = [{"enum": ["a", "b"]}, {"maxLength": 2}, {"pattern": "^[a-c]+$"}, False]
ODD = [
    *({"pattern": text} for text in ("(", "^(?!a)b$", r"(a)\1", r"\bx", "a^b", "(?i)a", "[b-a]")),
    *({keyword: 2} for keyword in ("multipleOf", "type", "required", "items", "enum", "$ref")),
    *({keyword: []} for keyword in ("enum", "anyOf", "oneOf", "type", "properties")),
    {"uniqueItems": True},
    {"not": {}},
    {"format": "colour"},
    {"minLength": -1},
    {"maxItems": "3"},
    {"maximum": float("inf")},
    {"const": float("inf")},
    {"$ref": "#/nowhere"},
]


def random_schema(rng, depth):
    def some(**keywords):
        return {name: make() for name, make in keywords.items() if rng.random() < 0.4}

    def child():
        return rng.choice([True, False]) if rng.random() < 0.05 else random_schema(rng, depth - 1)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randint(0, 3)

    def bound():
        return rng.choice(BOUNDS)

    kinds = {
        "string": lambda: rng.choice(
            [
                some(minLength=count, maxLength=lambda: rng.choice([0, 1, 3, 300])),
                {"pattern": rng.choice(PATTERNS)},
                {"format": rng.choice([*FORMATS])},
                {"pattern": rng.choice(PATTERNS), "minLength": count(), "maxLength": 6},
            ]
        ),
        "integer": lambda: some(
            minimum=bound, exclusiveMaximum=bound, multipleOf=lambda: rng.choice([2, 7, 1.5])
        ),
        "number": lambda: some(exclusiveMinimum=bound, maximum=bound),
        "boolean": dict,
        "null": dict,
    }
    if depth:
        kinds["array"] = lambda: some(
            items=child,
            prefixItems=children,
            minItems=count,
            maxItems=count,
            uniqueItems=lambda: rng.random() < 0.3,
        )
        kinds["object"] = lambda: some(
            properties=lambda: {name: child() for name in rng.sample(NAMES, count())},
            required=lambda: rng.sample(NAMES, rng.randint(0, 2)),
            additionalProperties=child,
            **rng.choice(
                [
                    {},
                    {},
                    {"propertyNames": lambda: rng.choice(KEYS)},
                    {"patternProperties": lambda: {"^a": child()}},
                ]
            ),
            **rng.choice([{}, {}, {"minProperties": count}, {"maxProperties": count}]),
        )
    named = rng.sample([*kinds], 1 if rng.random() < 0.8 else 2) + ["object"] * (depth > 1)
    named = [*dict.fromkeys(named[-2:] if rng.random() < 0.3 else named[-1:])]
    schema = {"type": named if len(named) > 1 else named[0]}
    for kind in named:
        schema |= kinds[kind]()
    extra = rng.random()
    if extra < 0.1:
        return rng.choice([{}, schema]) | {"enum": rng.sample(VALUES, 4)}
    if extra < 0.3 and depth:
        return rng.choice([{}, {}, schema]) | {rng.choice(["anyOf", "oneOf", "allOf"]): children()}
    if extra < 0.38:
        return {"$ref": rng.choice(["#/$defs/shared", "#/$defs/tree"])}
    return schema | rng.choice(ODD) if extra < 0.42 else schema


def whole_schema(seed):
    rng = random.Random(seed)
    tree = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}}
    while "shared" in str(shared := random_schema(rng, 1)):  # jsonschema would follow it for ever.
        pass
    return {
        "type": "object",
        "properties": {"value": random_schema(rng, 2)},
        "required": ["value"],
        "$defs": {"shared": shared, "tree": tree},
    }


@contextmanager
def refusing_by_name(seed, schema):
    try:
        yield
    except tokenway.InvalidRequest as error:
        assert re.search(r"`[$\w]+` at #", error.message), (seed, schema)
    except Exception as error:
        error.add_note(f"seed {seed}: {schema}")
        raise


@pytest.mark.mostly_slow
@pytest.mark.parametrize("family", ["qwen", "v32"])
@pytest.mark.parametrize("masks", LIBRARIES)
def test_a_random_output_is_valid_or_caught_unless_its_keyword_and_path_are_named(masks, family):
    """As an answer for one family, and as the raw parameters of a call for the other."""
    delivered, seeds = 0, range(200) if family == "qwen" else range(200, 300)
    for seed in seeds:
        schema, definition = whole_schema(seed), tool("f", strict=True)
        definition["function"]["parameters"] = schema
        called = {"tools": [definition], "tool_choice": "required", "parallel_tool_calls": False}
        fields = schema_format(schema) if family == "qwen" else called
        with refusing_by_name(seed, schema):
            for attempt in range(2):
                outcome = walk(masks, family, attempt, **fields)
                answer = outcome.answer
                text = answer.content if family == "qwen" else answer.tool_calls[0].arguments
                assert_valid_or_caught(outcome, text, as_python_reads_it(schema))
                delivered += outcome.fault is None
    assert delivered > len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("masks", LIBRARIES)
def test_no_valid_value_is_forbidden(masks):
    """Objects are left to the next test, since a grammar may order and close them."""
    scalars = [
        *VALUES[:10],
        *BOUNDS[:-1],
        14,
        -21,
        1e-9,
        "abc",
        "123-4",
        "<a>",
        "a.b",
        "x\n",
        "éé\n",
    ]
    candidates = [*scalars, *([each] for each in scalars), [], [1, "a"], [None, True, 0]]
    taken = 0
    for seed in range(300):
        schema = {"properties": {"value": random_schema(random.Random(seed), seed % 2)}}
        schema["$defs"] = {"shared": {}, "tree": {}}
        if '"format"' in json.dumps(schema) or any(str(odd)[1:-1] in str(schema) for odd in ODD):
            continue
        judge = jsonschema.Draft202012Validator(as_python_reads_it(schema))
        for value in [each for each in candidates if judge.is_valid({"value": each})][
            seed % 3 :: 3
        ]:
            text = json.dumps({"value": value}, ensure_ascii=False)
            assert deliver(masks, "llama", text, **schema_format(schema)).fault is None
            taken += 1
    assert taken > 500


@pytest.mark.vllm
@pytest.mark.parametrize(("writer", "reader"), list(permutations([LlguidanceMasks, VllmMasks])))
def test_a_valid_value_from_one_library_passes_the_other(writer, reader):
    for seed in range(150):
        fields = schema_format(schema := whole_schema(seed))
        if "patternProperties" in str(schema):  # Only llguidance closes such an object in full.
            continue
        with refusing_by_name(seed, schema):
            if (outcome := walk(writer, "llama", seed, **fields)).fault is None:
                text = json.dumps(json.loads(outcome.answer.content), ensure_ascii=False)
                assert takes(reader, "llama", text.replace("\x7f", r"\u007f"), **fields), text


def as_python_reads_it(value):
    if isinstance(value, dict):
        return {key: as_python_reads_it(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_python_reads_it, value))
    if isinstance(value, str) and value.startswith("^"):
        return "(?a)" + value.replace("(?<year>", "(").replace("$", r"\Z")
    return value


def test_a_range_of_integers_matches_exactly_those_within_it():
    rng = random.Random(1)

    def number():
        return rng.randint(-(10 ** rng.randint(0, 5)), 10 ** rng.randint(0, 5))

    for _ in range(400):
        lowest, highest = bounds = sorted([number(), number()])
        lowest, highest = rng.choice([(lowest, highest), (None, highest), (lowest, None)])
        pattern = re.compile(xgrammar.integers_between(lowest, highest))
        near = [bound + change for bound in bounds for change in (-1, 0, 1)]
        for value in [*near, *(number() for _ in range(30))]:
            is_within = (lowest is None or lowest <= value) and (
                highest is None or value <= highest
            )
            assert bool(pattern.fullmatch(str(value))) == is_within


@pytest.mark.parametrize("pattern", [text for text in PATTERNS if "<year>" not in text])
def test_a_rewritten_pattern_matches_what_the_original_does(pattern):
    rng, rewritten = random.Random(2), re.compile(regex.source(regex.parse(pattern)))
    original = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
    samples = ["", "abc", "123-4", "abcab", '"\\', "<a>", "a.b", "éé\n"]
    samples += ["".join(rng.choices('abcx1-.,é"<> ', k=rng.randint(1, 5))) for _ in range(500)]
    assert [bool(rewritten.fullmatch(text)) for text in samples] == [
        bool(original.search(text)) for text in samples
    ]
