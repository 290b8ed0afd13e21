"""For each family in ../shared: the time to detect its format, and to parse a long argument.

    python -m benchmarks.families [NAME ...]

Prints Markdown, and fails if detection takes a second, or a token costs twice as much in an
argument of 16k tokens as in one of 1k.
"""

import argparse
import json
import sys
import time
from types import SimpleNamespace

from benchmarks.report import table
from tests.support import families, models
from tokenway.config.settings import FormatSettings
from tokenway.formats.model_format import ModelFormat
from tokenway.offline import ChatFormat
from tokenway.tokens.encoder import Encoder
from tokenway.tokens.files import read_model_files
from tokenway.tokens.vocabulary import shared

MOST_SECONDS, MOST_GROWTH = 1, 2
CODE = "if (a[0] < b) { run(x, y); } else stop"
"""It has what parsers look out for, but nothing that a shape would escape."""


def detected(name: str) -> tuple[ModelFormat, float]:
    """The seconds are those after the tokenizer has loaded."""
    folder = str(families.folder(name))
    settings, files = FormatSettings(model=folder), read_model_files(folder)
    shared(Encoder, files.vocabulary, settings.token_cache_bytes).plain.wait_until_loaded()
    start = time.perf_counter()
    return ModelFormat(settings, files), time.perf_counter() - start


def string_argument(name: str) -> SimpleNamespace | None:
    """A reference output with a call, in which one argument's text can be replaced."""
    for case in families.cases(name, "outputs"):
        for call in case["expect"]["tool_calls"][:1]:
            for key, value in call["arguments"].items():
                if isinstance(value, str) and value.isalpha() and case["output"].count(value) == 1:
                    return SimpleNamespace(**case, key=key, value=value)
    return None


def cost_of_a_token(model: ModelFormat, case: SimpleNamespace, tokens: int) -> float:
    """The least of five runs, without what the call costs while its argument is short."""
    chat = ChatFormat(model)

    def cost(value: str) -> tuple[float, int]:
        ids, seconds = models.encode(model, case.output.replace(case.value, value)), []
        for _ in range(5):
            start = time.process_time()
            reply = chat.parse(case.request, ids)
            seconds.append(time.process_time() - start)
            assert json.loads(reply.tool_calls[0].arguments)[case.key] == value
        return min(seconds), len(ids)

    long = " ".join([CODE] * (tokens // len(models.encode(model, CODE))))
    (short_cost, short_size), (long_cost, long_size) = cost(CODE), cost(long)
    return (long_cost - short_cost) / (long_size - short_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=families.NAMES)
    rows, is_met = [], True
    for name in parser.parse_args().names:
        model, seconds = detected(name)
        cells = ["no such call", ""]
        if case := string_argument(name):
            short, long = (cost_of_a_token(model, case, tokens) for tokens in (1000, 16_000))
            cells = [f"{long * 1e6:.1f}", f"{long / short:.2f}"]
            is_met &= long / short < MOST_GROWTH
        rows.append([name, f"{seconds:.2f}", *cells])
        is_met &= seconds < MOST_SECONDS
    print(table(["Family", "Detection, s", "µs a token at 16k", "16k against 1k"], rows))
    if not is_met:
        sys.exit("A family is too slow.")


if __name__ == "__main__":
    main()
