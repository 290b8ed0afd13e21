"""What our grammars cost an engine, beside xgrammar's own conversion of the same schemas.

    python -m benchmarks.grammars [--rounds N]

Prints Markdown, and fails if compiling, or a token's mask, takes over twice xgrammar's own time.
The schemas, each with a value, are those of ../shared/grammars, and the vocabulary is Qwen3's.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import xgrammar
from transformers import AutoTokenizer

from benchmarks.report import table
from tests.support import models
from tests.support.requests import schema_format, tool
from tests.support.walks import start
from tokenway import InvalidRequest
from tokenway.engines.xgrammar import structural_tag

FAMILY, MOST_RATIO = "qwen3", 2
CALL = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'


class Cost(NamedTuple):
    compiling: float
    each_token: float


def cost(compile: Callable[[], Any], text: str) -> Cost | None:
    """CPU seconds. None if the grammar stops the text."""
    ids = models.encode(FAMILY, text + "<|im_end|>")
    began = time.process_time()
    grammar = compile()
    matcher = xgrammar.GrammarMatcher(grammar)
    mask = xgrammar.allocate_token_bitmask(1, grammar.tokenizer_info.vocab_size)
    compiled = time.process_time()
    for id in ids:
        matcher.fill_next_token_bitmask(mask)
        if not matcher.accept_token(id):
            return None
    return Cost(compiled - began, (time.process_time() - compiled) / len(ids))


def our_tag(**fields: Any) -> str:
    reader, constraint = start(FAMILY, enable_thinking=False, **fields)
    return structural_tag(reader.parser.grammar(constraint), models.model(FAMILY).vocabulary)


def as_answer(schema: Any, text: str) -> tuple[str, str, str]:
    """Our structural tag, what xgrammar gets without us, and the output."""
    return our_tag(**schema_format(schema)), json.dumps(schema), text


def as_call(schema: Any, text: str) -> tuple[str, str, str]:
    definition = tool("f", strict=True)
    definition["function"]["parameters"] = schema
    begin, end = CALL.split("%s")
    content = {"type": "json_schema", "json_schema": schema}
    plain = {"type": "tag", "begin": begin, "content": content, "end": end}
    ours = our_tag(tools=[definition], tool_choice="required", parallel_tool_calls=False)
    return ours, json.dumps({"type": "structural_tag", "format": plain}), CALL % text


def ratios(cases: list[Any], use: Callable[..., tuple[str, str, str]], info: Any) -> list[Cost]:
    """Each side has a compiler of its own, whose cache spans the schemas as in an engine."""
    ours, theirs = (xgrammar.GrammarCompiler(info, max_threads=1) for _ in range(2))
    own = theirs.compile_json_schema if use is as_answer else theirs.compile_structural_tag
    found = []
    for case in cases:
        with suppress(InvalidRequest, RuntimeError):
            tag, plain, text = use(case["schema"], json.dumps(case["value"], ensure_ascii=False))
            base = cost(partial(own, plain), text)
            if base and (measured := cost(partial(ours.compile_structural_tag, tag), text)):
                found.append(Cost(*(a / b for a, b in zip(measured, base, strict=True))))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    lines = (models.SHARED / "grammars" / "schemas.jsonl").read_bytes().splitlines()
    cases = list(map(json.loads, lines))
    tokenizer = AutoTokenizer.from_pretrained(models.folder(FAMILY))
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    rows, is_met = [], True
    for name, use in (("An answer", as_answer), ("A required call", as_call)):
        found = [each for _ in range(rounds) for each in ratios(cases, use, info)]
        means = [geometric_mean(column) for column in zip(*found, strict=True)]
        compared = f"{len(found) // rounds} of {len(cases)}"
        rows.append([name, compared, *(f"{mean:.2f}" for mean in means)])
        is_met &= max(means) <= MOST_RATIO
    print(table(["The schema binds", "Schemas", "Compiling", "Each token"], rows))
    if not is_met:
        sys.exit("A grammar costs too much.")


if __name__ == "__main__":
    main()
