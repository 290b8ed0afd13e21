"""Takes a tokenizer's merges past transformers, which only copies them, but does so many times.

It loads a tokenizer.json that has only the first few. If those come out as they went in, all are
put into the result.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

_SAMPLE = 64


def load_without_merges(path: Path, load: Callable[[str], Any]) -> tuple[Any, str] | None:
    """What `load` makes of the shortened file, and the whole tokenizer.json of that.

    None if the file must be loaded as it is.
    """
    try:
        content = orjson.loads(path.read_bytes())
        merges = [m if isinstance(m, str) else " ".join(m) for m in content["model"]["merges"]]
    except (KeyError, TypeError, ValueError):
        return None
    # As one string, a merge is read in half the time of a pair, by both libraries.
    written = orjson.dumps(merges).decode()
    is_ambiguous = written.count(" ") != len(merges) or '"#version' in written
    if is_ambiguous or len(set(merges)) < max(len(merges), _SAMPLE):
        return None
    sample = content["model"]["merges"] = [merge.split(" ") for merge in merges[:_SAMPLE]]
    with ExitStack() as stack:
        try:
            short = Path(stack.enter_context(TemporaryDirectory()), path.name)
            short.write_bytes(orjson.dumps(content))
        except OSError:  # A container may have no place to write to.
            return None
        tokenizer = load(str(short))
    source = tokenizer.backend_tokenizer.to_str()
    ending = '"merges":%s}}'
    rest = source.removesuffix(ending % orjson.dumps(sample).decode())
    return None if rest == source else (tokenizer, rest + ending % written)
