"""Models with one tokenizer share all that is built from it, which can be 200 MB."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from tokenway.tokens.vocabulary import Vocabulary

T = TypeVar("T")

_vocabularies: WeakValueDictionary[bytes, Vocabulary] = WeakValueDictionary()
# Building takes several times the memory of the result, so one thing is built at a time.
_lock = threading.RLock()


def vocabulary_of(source: bytes) -> Vocabulary:
    """`source` is a tokenizer.json."""
    digest = hashlib.sha256(source).digest()
    with _lock:
        if (vocabulary := _vocabularies.get(digest)) is None:
            vocabulary = _vocabularies[digest] = Vocabulary(Tokenizer.from_buffer(source), source)
        return vocabulary


def shared(build: Callable[..., T], vocabulary: Vocabulary, *arguments: Hashable) -> T:
    """`build(vocabulary, *arguments)`, made once for as long as the vocabulary is in use."""
    key: Any = (build, *arguments)
    if key not in vocabulary.derived:
        with _lock:
            if key not in vocabulary.derived:
                vocabulary.derived[key] = build(vocabulary, *arguments)
    return cast(T, vocabulary.derived[key])
