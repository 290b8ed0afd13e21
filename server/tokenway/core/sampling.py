"""How tokens are to be sampled, and what is known of each one."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Sampling:
    """The field names are vLLM's."""

    max_tokens: int | None = None
    """None is the rest of the context."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives to report beside each token; None for no logprobs at all."""
    prompt_logprobs: int | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] | None = None
    routed_experts_prompt_start: int | None = None
    """The first position whose experts are wanted, from an engine that tells them."""


Experts = NDArray[np.integer[Any]]
"""For each position and layer, the experts to which it was routed."""
SamplingMask = Sequence[int]
"""The ids among which a token was drawn, after `top_k` and `top_p`."""


LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids, best first."""
    rank: int = 0
    """The token's place among all, from 1. It is 0 where the engine does not tell."""


class PackedLogprobs(Sequence[Logprob]):
    """Many of them in a tenth of the memory, with nothing for the garbage collector to visit."""

    def __init__(self, entries: Iterable[Logprob] = ()) -> None:
        self._ids, self._values, self._starts = array("I"), array("d"), array("I", [0])
        self._ranks = array("I")
        self.extend(entries)

    def append(self, entry: Logprob) -> None:
        for id, value in (entry[:2], *entry.top):
            self._ids.append(id)
            self._values.append(value)
        self._starts.append(len(self._ids))
        self._ranks.append(entry.rank)

    def extend(self, entries: Iterable[Logprob]) -> None:
        for entry in entries:
            self.append(entry)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, place: Any) -> Any:
        row = slice(self._starts[place], self._starts[place + 1])
        own, *top = zip(self._ids[row], self._values[row], strict=True)
        return Logprob(*own, tuple(top), self._ranks[place])


Span = tuple[int, int]
"""Its start, and the position after its end."""


def spans_of(positions: Iterable[int]) -> list[Span]:
    """In the order given, with each run of consecutive positions as one span."""
    spans: list[Span] = []
    for position in positions:
        start = spans.pop()[0] if spans and spans[-1][1] == position else position
        spans.append((start, position + 1))
    return spans
