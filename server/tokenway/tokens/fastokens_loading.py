"""Loads a tokenizer into `fastokens` on a thread: it takes seconds, mostly without the GIL."""

import logging
import os
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Event, Lock, Thread
from typing import Any

import orjson

from tokenway.core import memory

logger = logging.getLogger(__name__)

_one_at_a_time = Lock()
"""Loading takes several times the memory of the result."""
_ONLY_PLAIN_TEXT: dict[str, Any] = {
    "added_tokens": [],
    **dict.fromkeys(("truncation", "padding", "post_processor", "decoder")),
}


def load_fastokens(
    source: bytes, probe: Mapping[str, "array[int]"], use: Callable[[Any], None]
) -> Thread:
    """`use` gets the tokenizer, without its added tokens, if it gives the ids in `probe`.

    Returns when the part that holds the GIL has begun, so that it cannot stall a first request.
    """
    has_begun = Event()

    def load() -> None:
        try:
            with _one_at_a_time:
                if (tokenizer := _parse(source, has_begun)) and _agrees(tokenizer, probe):
                    use(tokenizer)
                memory.give_back()
        finally:
            has_begun.set()

    # Not a daemon: a thread that returns from Rust into a finished interpreter aborts the process.
    thread = Thread(target=load, name="fastokens", daemon=False)
    thread.start()
    has_begun.wait()
    return thread


def _parse(source: bytes, has_begun: Event) -> Any:
    # Its pool has a thread for each core, and each keeps 34 MB for every tokenizer.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    try:
        import fastokens

        # `tokenizers` writes the model last, and that part is too large to parse once more.
        head, key, model = source.partition(b',"model":{')
        head = orjson.dumps(orjson.loads(head + b"}") | _ONLY_PLAIN_TEXT)
        plain = (head[:-1] + key + model).decode()
        has_begun.set()
        return fastokens.Tokenizer.from_json_str(plain)
    except (ImportError, ValueError) as error:
        logger.debug("fastokens is not used: %s", error)
        return None


def _agrees(tokenizer: Any, probe: Mapping[str, "array[int]"]) -> bool:
    for text, ids in probe.items():
        # It raises on a byte that the vocabulary lacks, and `tokenizers` then takes such a text.
        with suppress(ValueError):
            tokenizer.encode_batch_flat([text])  # It builds tables at first, here without the GIL.
            if tokenizer.encode(text).ids != ids.tolist():
                logger.warning("fastokens disagrees with tokenizers on this model, and is not used")
                return False
    return True
