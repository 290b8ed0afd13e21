"""Random walks under the token masks that an engine's grammar library gives."""

import json
import re
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from tests.support import models
from tests.support.requests import user
from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.events import fold
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.xgrammar.structural_tag import structural_tag
from tokenway.formats.reader import Reader
from tokenway.parsers.constraint import constraint_of
from tokenway.parsers.declared_calls import call_formats
from tokenway.parsers.declared_reasoning import reasoning_format
from tokenway.protocols.chat.convert import to_task
from tokenway.protocols.chat.request import ChatBody

LONGEST_WALK = 3000
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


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
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size] != 0

    def accept(self, id):
        return self._matcher.consume_token(id)


LIBRARIES = [LlguidanceMasks, pytest.param(VllmMasks, marks=pytest.mark.vllm)]


@cache
def token_kinds(family):
    """Control tokens, tokens that end something, tokens of markup, and those with any text."""
    model = models.model(family)
    texts = [model.vocabulary.bytes_of(id) for id in range(model.vocabulary_size)]
    controls = np.isin(np.arange(len(texts)), [*model.vocabulary.control_ids])
    ends = np.array([text in (b'"', b"}", b"]", b'"}', b"</", b",", b"@", b".") for text in texts])
    markup = np.array([any(byte in b'"\\<>[]{}|/\n\t' for byte in text) for text in texts])
    return controls, ends, markup, np.array([bool(text) for text in texts])


@cache
def closers_of(family):
    """What closes a thought, an answer or a raw string, which chance alone would not find."""
    model = models.model(family)
    texts = {text for text in ("</think>", "<|end|>") if text in model.vocabulary}
    patterns = [form.argument for form in call_formats(model.calls.value)]
    if form := reasoning_format(model.reasoning.value):
        patterns += [form.thought, form.answer, "{content}" + form.separator, form.ending]
    texts |= {re.split(r"\{(?:value|reasoning|content)\}", text)[-1].rstrip() for text in patterns}
    return [models.encode(family, text) for text in sorted(texts) if text] or [[]]


def start(family, *, for_llguidance=False, **fields):
    model = models.model(family)
    task = to_task(
        ChatBody.model_validate({"messages": [user("Go")], **fields}), model, Adjustments()
    )
    prompt = model.encode(model.write(task.source))
    reader = Reader(model, task.source, prompt, task.rules, model.stop_ids)
    return reader, constraint_of(
        task.source, Limits(), task.answer_format, model.vocabulary, for_llguidance=for_llguidance
    )


def walk(masks_of, family, seed, *, budget=None, unenforced=None, **fields):
    """Returns the parsed answer and its finish. It takes control tokens wherever it can.

    `unenforced` gets the fields that the grammar does not hold to.
    """
    model, random = models.model(family), np.random.default_rng(seed)
    reader, constraint = start(family, for_llguidance=masks_of is LlguidanceMasks, **fields)
    masks = masks_of(family, reader.parser.grammar(constraint))
    if unenforced is not None:
        unenforced |= constraint.unenforced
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
            finish = reader.finish(cut_off=False)
            return fold(reader.out.take()), finish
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


def assert_valid(family, text, schema):
    """No text can spell a control string either, so the absence of one shows that of its token."""
    assert not models.files(family).vocabulary.control_pattern.search(text), text
    jsonschema.Draft202012Validator(schema, format_checker=FORMATS).validate(json.loads(text))
