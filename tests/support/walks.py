"""Random walks under the token masks that an engine's grammar library gives."""

import asyncio
import json
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import AsyncMock

import jsonschema
import numpy as np
import pytest

from tests.support import models
from tests.support.requests import user
from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.errors import InvalidOutput
from tokenway.core.events import Answer, Finish, fold
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.xgrammar import structural_tag
from tokenway.formats.reader import Reader
from tokenway.parsers.constraint import constraint_of
from tokenway.parsers.declared_calls import call_formats
from tokenway.parsers.declared_reasoning import reasoning_format
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.value_checks import CheckedOutlet, Demands
from tokenway.protocols.chat.request import ChatBody, to_task

LONGEST_WALK = 3000
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_UNKNOWN_TO_THE_JUDGE = "`format`|`multipleOf`|not finite|half a character|a key twice"


@cache
def vllm_backend(family):
    """One for all grammars, as in an engine: xgrammar's cache spans them."""
    from transformers import AutoTokenizer
    from vllm.config import StructuredOutputsConfig
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    config = SimpleNamespace(
        structured_outputs_config=StructuredOutputsConfig(),
        model_config=None,
        speculative_config=None,
    )
    tokenizer = AutoTokenizer.from_pretrained(models.folder(family))
    return XgrammarBackend(config, tokenizer, models.model(family).vocabulary_size)


class VllmMasks:
    def __init__(self, family, grammar):
        import xgrammar
        from vllm.v1.structured_output.backend_types import StructuredOutputOptions

        model = models.model(family)
        self._size = model.vocabulary_size
        self._bitmask = xgrammar.allocate_token_bitmask(1, self._size)
        self._matcher = vllm_backend(family).compile_grammar(
            StructuredOutputOptions.STRUCTURAL_TAG,
            structural_tag(grammar, model.vocabulary),
            {*model.stop_ids},
        )

    def allowed(self):
        self._matcher.fill_bitmask(self._bitmask, 0)
        bits = np.unpackbits(self._bitmask.numpy().view(np.uint8), bitorder="little")
        return bits[: self._size].astype(bool)

    def accept(self, id):
        return self._matcher.accept_tokens("walk", [id])

    def would_accept(self, id):
        return bool(self._matcher.validate_tokens([id]))


@cache
def matchers(family):
    return Matchers(models.model(family), models.model(family).vocabulary_size)


class LlguidanceMasks:
    def __init__(self, family, grammar):
        self._size = models.model(family).vocabulary_size
        self._matcher = matchers(family).create(grammar)

    def allowed(self):
        return np.frombuffer(self._matcher.allowed(), np.uint8)[: self._size] != 0

    def accept(self, id):
        return self._matcher.accept(id)


LIBRARIES = [LlguidanceMasks, pytest.param(VllmMasks, marks=pytest.mark.vllm)]


@cache
def token_kinds(family):
    """Control tokens, tokens that end something, tokens of markup, and those with any text."""
    model = models.model(family)
    texts = [model.vocabulary.bytes_of(id) for id in range(model.vocabulary_size)]
    controls = np.isin(np.arange(len(texts)), [*model.vocabulary.control_ids])
    ends = np.array([text in b"""' " } ] ) "} </ , @ . 1""".split() for text in texts])
    markup = np.array([any(byte in b'"\\<>[]{}|/\n\t' for byte in text) for text in texts])
    markup &= np.array([not text.isspace() for text in texts])  # JSON could take it without end.
    return controls, ends, markup, np.array([bool(text) for text in texts])


@cache
def closers_of(family):
    """What closes a thought, an answer or a raw string, which chance alone would not find."""
    model = models.model(family)
    texts = {text for text in ("</think>", "<|end|>") if text in model.vocabulary}
    forms = call_formats(model.calls.value)
    patterns = [form.argument for form in forms]
    patterns += [form.argument.replace("{value}", form.string) for form in forms if form.string]
    if form := reasoning_format(model.reasoning.value):
        patterns += [form.thought, form.answer, "{content}" + form.separator, form.ending]
    texts |= {re.split(r"\{(?:value|reasoning|content)\}", text)[-1].rstrip() for text in patterns}
    texts.add(model.files.special_tokens["eos_token"])
    return [models.encode(family, text) for text in sorted(texts) if text]


class Outcome(NamedTuple):
    answer: Answer
    finish: Finish
    fault: str | None
    """Why the gateway would not deliver it."""


def start(family, *, level="auto", **fields):
    model = models.model(family)
    task = to_task(
        ChatBody.model_validate({"messages": [user("Go")], **fields}), model, Adjustments()
    )
    task = replace(task, source=replace(task.source, tool_strict_level=level))
    prompt = model.encode(model.write(task.source))
    reader = Reader(
        model, task.source, prompt, task.rules, model.stop_ids, wanted=task.answer_format
    )
    return reader, constraint_of(task.source, Limits(), task.answer_format, model.vocabulary)


def _outcome(reader, constraint):
    finish, fault = reader.finish(cut_off=False), None
    events = reader.out.take()
    demands = Demands(constraint, Adjustments())
    outlet = CheckedOutlet(SimpleNamespace(deliver=AsyncMock()), demands, reader)
    try:
        asyncio.run(outlet.deliver(Delta(0, events, [], [], finish)))
    except InvalidOutput as error:
        fault = error.message
    return Outcome(fold(events), finish, fault)


def deliver(masks_of, family, output, **fields):
    """Has the model write this, which the grammar must allow."""
    reader, constraint = start(family, **fields)
    masks, model = masks_of(family, reader.parser.grammar(constraint)), models.model(family)
    for id in [*models.encode(family, output), model.files.special_id("eos_token")]:
        written = model.vocabulary.decode(reader.token_ids)
        allowed = masks.allowed()  # Of a text that must come, llguidance offers one cut alone.
        is_taken = (allowed[id] or allowed.sum() == 1) and masks.accept(id)
        assert is_taken, f"it stops after {written!r} of {output!r} under {fields}"
        reader.feed(id)
    return _outcome(reader, constraint)


def walk(masks_of, family, seed, *, budget=None, **fields):
    """Has the model write at random. It takes control tokens wherever it can."""
    model, random = models.model(family), np.random.default_rng(seed)
    reader, constraint = start(family, **fields)
    masks = masks_of(family, reader.parser.grammar(constraint))
    controls, ends, markup, any_text = token_kinds(family)
    closers = closers_of(family)
    planned = []
    while len(reader.token_ids) < LONGEST_WALK:
        allowed = masks.allowed() & any_text
        assert allowed.any(), f"no way on after {model.vocabulary.decode(reader.token_ids)!r}"
        if not planned and random.random() < 0.25:
            planned = [*closers[random.integers(len(closers))]]
        if planned and allowed[planned[0]]:
            id = planned.pop(0)
        else:
            planned, kind = [], [controls, ends, ends, markup, any_text][random.integers(5)]
            id = int(
                random.choice(np.flatnonzero(allowed & kind if (allowed & kind).any() else allowed))
            )
        assert masks.accept(id), f"the mask allows {id}, and the grammar does not"
        if reader.feed(id):
            return _outcome(reader, constraint)
        if reader.parser.thinking and budget is not None and reader.reasoning_tokens >= budget:
            for forced in model.encoder.encode(reader.parser.closing(), at_start=False):
                reader.feed(forced)
            masks, planned = masks_of(family, reader.parser.grammar(constraint)), []
    raise AssertionError(f"no end in {model.vocabulary.decode(reader.token_ids)[-300:]!r}")


def takes(masks_of, family, output, **fields):
    """Whether the grammar lets the model write just this, and end."""
    reader, constraint = start(family, **fields)
    masks = masks_of(family, reader.parser.grammar(constraint))
    ids = models.encode(family, output) if isinstance(output, str) else output
    return all(map(masks.accept, [*ids, models.files(family).special_id("eos_token")]))


def succeeds(masks_of, family, output, **fields):
    """Whether neither the grammar nor the check stops it."""
    is_taken = takes(masks_of, family, output, **fields)
    return is_taken and deliver(masks_of, family, output, **fields).fault is None


def assert_valid_or_caught(outcome, text, schema):
    """The judge is another library. It knows fewer formats, and no exact steps."""
    validator = jsonschema.Draft202012Validator(schema, format_checker=FORMATS)
    try:
        errors = list(validator.iter_errors(json.loads(text)))
    except (ValueError, OverflowError) as error:
        errors = [SimpleNamespace(validator="JSON", message=str(error))]
    if outcome.fault is None:
        assert [e.message for e in errors if e.validator != "multipleOf"] == [], (text, schema)
    elif not errors:
        assert re.search(_UNKNOWN_TO_THE_JUDGE, outcome.fault), (outcome.fault, text, schema)


def assert_calls_are_valid_or_caught(outcome, schemas):
    """The markup is always right, and only a loosely held keyword can be broken."""
    assert list(outcome.finish.malformed) == []
    if outcome.fault:
        assert re.search(f"Length`|`pattern`|{_UNKNOWN_TO_THE_JUDGE}", outcome.fault), outcome
        return
    for call in outcome.answer.tool_calls:
        assert_valid_or_caught(outcome, call.arguments, schemas[call.name])
