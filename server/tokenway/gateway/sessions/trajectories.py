"""A session's calls as chains, in which each prompt has every id of the call before it.

Each call is in one chain, so each sampled token is trained on once.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tokenway.gateway.sessions.calls import Call

Chain = list[int]


class Targets(NamedTuple):
    loss_mask: bytearray
    logprobs: "array[float]"


def chains_of(calls: Sequence[Call]) -> list[Chain]:
    """Of the calls that go on from one, the first that finished does so in its chain."""
    next_of: dict[int, int] = {}
    for index in sorted(range(len(calls)), key=lambda index: calls[index].is_aborted):
        if (follows := calls[index].head.place.follows) is not None:
            next_of.setdefault(follows, index)
    chains = [[first] for first in sorted({*range(len(calls))} - {*next_of.values()})]
    for chain in chains:
        while chain[-1] in next_of:
            chain.append(next_of[chain[-1]])
    return chains


def targets_of(chain: Sequence[Call]) -> Targets:
    """Both are 0 wherever the chain's own calls did not sample."""
    length = chain[-1].length
    mask, logprobs = bytearray(length), array("d", bytes(8 * length))
    for call in chain:
        if call.head.facts.get("invalid"):  # The gateway threw it away, so it earned no reward.
            continue
        start = call.head.prompt_length
        mask[start : call.length] = b"\1" * len(call.logprobs)
        logprobs[start : call.length] = call.logprobs
        for first, end in call.head.forced:
            mask[start + first : start + end] = bytes(end - first)
    return Targets(mask, logprobs)
