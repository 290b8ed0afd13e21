"""How tokens are to be sampled, and what is known of each one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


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


LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids, best first."""
