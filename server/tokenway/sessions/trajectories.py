"""A session's calls as chains, in which each prompt has every id of the call before it.

Each call is in one chain, so each sampled token is trained on once.
"""

from array import array
from collections.abc import Sequence, Set
from typing import NamedTuple

from tokenway.sessions.calls import Call

Chain = list[int]


class Targets(NamedTuple):
    loss_mask: bytearray
    logprobs: "array[float]"


def chains_of(calls: Sequence[Call], aborted: Set[int], rewarded_calls: int) -> list[Chain]:
    """Of the calls that go on from one, the first that finished does so in its chain.

    No chain goes on past the reward, which the later calls have not earned.
    """
    next_of: dict[int, int] = {}
    for index in sorted(range(len(calls)), key=lambda index: index in aborted):
        follows = calls[index].head.place.follows
        if follows is not None and not follows < rewarded_calls <= index:
            next_of.setdefault(follows, index)
    chains = [[first] for first in sorted({*range(len(calls))} - {*next_of.values()})]
    for chain in chains:
        while chain[-1] in next_of:
            chain.append(next_of[chain[-1]])
    return chains


def targets_of(calls: Sequence[Call], length: int) -> Targets:
    """Both are 0 wherever these calls did not sample."""
    mask, logprobs = bytearray(length), array("d", bytes(8 * length))
    for call in calls:
        start = call.head.prompt_length
        mask[start : call.length] = b"\1" * len(call.logprobs)
        logprobs[start : call.length] = call.logprobs
        for first, end in call.head.forced:
            mask[start + first : start + end] = bytes(end - first)
    return Targets(mask, logprobs)
