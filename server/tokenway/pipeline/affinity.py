"""How a conversation and its turns are known again, by any gateway."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from xxhash import xxh3_128, xxh3_128_digest

from tokenway.core.conversation import Image, Message
from tokenway.engines.base import Affinity
from tokenway.pipeline.prompts import Prompt, opening

_RAW_OPENING = 1024
"""Tokens."""


def affinity_of(prompt: Prompt, cache_key: str | None) -> Affinity:
    name = (cache_key or "").encode()
    if prompt.conversation is None:
        return Affinity(name or xxh3_128_digest(prompt.ids[:_RAW_OPENING]), bool(name))
    messages = prompt.conversation.messages
    start = name or _digest(opening(prompt.conversation), _first_images(messages))
    turns = _turns(start, messages)
    images = _digest(b"", (image.url for image in prompt.images))
    return Affinity(start, bool(name), next(turns), next(turns, b""), images)


def _first_images(messages: Sequence[Message]) -> list[str]:
    first = next((message.parts for message in messages if not message.is_instruction), ())
    return [part.url for part in first if isinstance(part, Image)]


def _turns(start: bytes, messages: Sequence[Message]) -> Iterator[bytes]:
    """The latest first. Each is known by the reply before it, which clients seldom edit."""
    for place in reversed(range(len(messages) - 1)):
        reply = messages[place]
        if reply.role == "assistant" and messages[place + 1].role != "assistant":
            yield _digest(start, [str(place), reply.text(), *(call.id for call in reply.calls)])
    first = takewhile(lambda message: message.role != "assistant", messages)
    yield _digest(start, (message.text() for message in first if not message.is_instruction))


def _digest(start: bytes, texts: Iterable[str]) -> bytes:
    digest = xxh3_128(start)
    for text in texts:
        digest.update(text.encode())
    return digest.digest()
