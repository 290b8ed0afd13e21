"""Plain tokens go around the parsers, which must make no difference."""

import re
from random import Random

import pytest

from tests.support import models
from tests.support.formats import SAMPLES, TOOLS, model_of
from tests.support.walks import start

PLAIN = ["Two", " seats", " to", " Bern.", " größe", " ", "`", "```", ":", "book", " EN", "D"]
OTHERS = ["\n", "\n\n", "\t", "<", "[", "{", "🦉", "(", "END"]


def read(model, ids, fields, *, may_skip):
    """What each token did, and how many of them came while they could skip the parsers."""
    reader, _ = start(model, **fields)
    record, passed = [], 0
    for id in ids:
        if not may_skip:
            reader.plain = None
        passed += reader.plain is not None
        is_over = reader.feed(id)
        record.append((reader.out.take(), reader.reasoning_tokens, reader.has_thought))
        if is_over:
            break
    record.append((reader.finish(cut_off=False), reader.out.take(), reader.token_ids))
    return re.sub(r"call_[0-9a-f]{24}", "", repr(record)), passed


HARMONY = (
    "<|channel|>analysis<|message|>Two seats.<|end|>"
    "<|start|>assistant<|channel|>analysis<|message|>"
    "To Bern.<|end|><|start|>assistant<|channel|>final<|message|>It is booked."
)


@pytest.mark.parametrize("name", [*SAMPLES, "harmony"])
def test_each_token_makes_the_same_events_with_and_without_it(name):
    model = model_of(name) if name in SAMPLES else models.model(name)
    output, random, passed = SAMPLES[name].output if name in SAMPLES else HARMONY, Random(name), 0
    marks = re.findall(r"\w+|.", model.vocabulary.to_symbols(output), re.DOTALL)
    for _ in range(25):
        pieces = [model.vocabulary.from_symbols(mark) for mark in marks]
        for _ in range(random.randrange(12)):
            at = random.randrange(len(pieces) + 1)
            pieces[at:at] = random.choices(PLAIN * 3 + OTHERS, k=random.randrange(1, 6))
        ids = models.encode(model, "".join(pieces))
        fields = {"tools": random.choice([TOOLS, TOOLS, []]), "stop": random.choice([[], ["END"]])}
        slow, _ = read(model, ids, fields, may_skip=False)
        quick, count = read(model, ids, fields, may_skip=True)
        assert quick == slow
        passed += count
    assert passed
