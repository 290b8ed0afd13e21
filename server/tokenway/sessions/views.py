"""Sessions, calls and trajectories as JSON. Long arrays are made only as they are written.

A trajectory is a chain of calls, in which each prompt has every id of the call before it. Each call
is in one chain, so each sampled token is trained on once.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache, cached_property
from itertools import repeat
from typing import NamedTuple

import orjson
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.pipeline.policy import Policy
from tokenway.pipeline.samples import fingerprint
from tokenway.protocols.long_json import LargeItems, as_array, dumps
from tokenway.sessions.calls import Call
from tokenway.sessions.experts import RoutedExperts
from tokenway.sessions.notes import (
    NO_REWARDS,
    SAMPLED,
    is_rewarded,
    read_call_rewards,
    read_notes,
    rewards_of_call,
)
from tokenway.sessions.session import Session
from tokenway.sessions.stored import CALL_REWARDS, NOTES, SUMMARY, read_summary
from tokenway.store.holders import Holders
from tokenway.tokens.vocabulary import Vocabulary

_CALL_BYTES = 1000
_TOKEN_BYTES, _LOGPROB_BYTES, _ID_BYTES, _LIST_BYTES = 13, 20, 7, 3
_HIDDEN = ("date", "last_call", "withdrawn", SAMPLED)
_NOT_IN_FORMAT_1 = {"invalid": None, "malformed": None, "logprobs_mode": None, "tokenizer": None}
_OF_A_TRAJECTORYS_CALL = (
    "finish_reason",
    "aborted",
    "malformed",
    "created_at",
    "sampling",
    "reward",
    "rewards",
)
_PREVIEW_COMPARED, _TOKENS_SEARCHED = 40, 50_000

_Chain = list[int]


class _Targets(NamedTuple):
    loss_mask: bytearray
    logprobs: "array[float]"


def _chains_of(calls: Sequence[Call], aborted: Set[int], rewarded_calls: int) -> list[_Chain]:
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


def _targets_of(calls: Sequence[Call], length: int) -> _Targets:
    """Both are 0 wherever these calls did not sample."""
    mask, logprobs = bytearray(length), array("d", bytes(8 * length))
    for call in calls:
        start = call.head.prompt_length
        mask[start : call.length] = b"\1" * len(call.logprobs)
        logprobs[start : call.length] = call.logprobs
        for first, end in call.head.forced:
            mask[start + first : start + end] = bytes(end - first)
    return _Targets(mask, logprobs)


def _masks_of(calls: Sequence[Call]) -> Iterator[Sequence[int]]:
    """One for each token of the chain. It is empty where these calls did not sample."""
    position = 0
    for call in calls:
        yield from repeat((), call.head.prompt_length - position)
        yield from call.sampling_masks()
        position = call.length


def overview(parts: Mapping[str, bytes], holders: Holders) -> Json:
    summary = read_summary(parts[SUMMARY])
    fields = summary._asdict() | {
        "key": holders.label(summary.key),
        "closed": summary.closed_at is not None,
        "last_weight_versions": {each.model: each.version for each in summary.sampled},
        **read_notes(parts.get(NOTES, b"")),
    }
    shown = {name: value for name, value in fields.items() if name not in _HIDDEN}
    return {"id": summary.id, "object": "session", **shown}


class SessionView:
    """A session as it was when its parts were read. Its methods only compute."""

    def __init__(
        self,
        session: Session,
        parts: Mapping[str, bytes],
        holders: Holders,
        vocabularies: Mapping[str, Vocabulary],
    ) -> None:
        self._session = session
        self.summary = summary = read_summary(parts[SUMMARY])
        self._overview = overview(parts, holders)
        self._call_rewards = read_call_rewards(parts.get(CALL_REWARDS, b""))
        self._vocabularies = vocabularies
        self._sampling = cache(lambda node: from_json(session.requests.json([node]))["sampling"])
        self._sampling_size = cache(lambda node: len(session.requests.json([node])))
        self._speller = cache(self._find_speller)
        self.calls = session.calls[: summary.call_count]
        self.size = summary.bytes

    @cached_property
    def _rewarded_calls(self) -> int:
        """Format 1 did not count them, so its reward is for the calls that it wrote."""
        if not is_rewarded(self._overview):
            return 0
        count: int | None = self._overview["rewarded_calls"]
        return sum("tokenizer" not in c.head.facts for c in self.calls) if count is None else count

    @cached_property
    def _has_experts(self) -> bool:
        return any(call.experts for call in self.calls)

    @cached_property
    def _aborted(self) -> set[int]:
        return {index for index, call in enumerate(self.calls) if self.summary.is_aborted(call)}

    @cached_property
    def _unseen(self) -> set[int]:
        """The calls of which nothing shows that the client got their output."""
        return self._aborted - {call.head.place.follows for call in self.calls}

    @cached_property
    def chains(self) -> list[_Chain]:
        return _chains_of(self.calls, self._aborted, self._rewarded_calls)

    @cached_property
    def _chain_of(self) -> dict[int, int]:
        return {index: number for number, chain in enumerate(self.chains) for index in chain}

    def whole_size(self) -> int:
        """About the bytes of `whole`."""
        return sum(map(self._call_size, range(len(self.calls))))

    def _call_size(self, index: int) -> int:
        rewards = dumps(rewards_of_call(self._call_rewards, index))
        return _CALL_BYTES + self._sampling_size(self.calls[index].head.sampling) + len(rewards)

    def whole(self) -> Json:
        calls = LargeItems(map(self._call, range(len(self.calls))))
        return self._overview | {"trajectory_count": len(self.chains), "calls": calls}

    def experts_and_masks_size(self, chain: _Chain, experts_start: int = 0) -> int:
        """About their bytes, in a view of the chain."""
        size = (
            RoutedExperts(self.calls, chain[-1], experts_start).size() if self._has_experts else 0
        )
        if masked_ids := sum(self.calls[index].head.masked_ids for index in chain):
            size += _ID_BYTES * masked_ids + _LIST_BYTES * self.calls[chain[-1]].length
        return size

    def _experts(self, index: int, start: int = 0) -> Json:
        if not self._has_experts:
            return {"routed_experts": None, "routed_experts_spans": []}
        return RoutedExperts(self.calls, index, start).json()

    def call_with_tokens(self, index: int, experts_start: int) -> Json:
        session, call = self._session, self.calls[index]
        ids, length, facts = session.sequence(call), call.head.prompt_length, call.head.facts
        alternatives = call.alternatives.splitlines()
        # An engine counts an image's tokens, where these ids have its placeholder.
        cached = facts["cached_tokens"] if facts["input_tokens"] == length else 0
        return self._call(index) | {
            "request": from_json(session.requests.json(call.head.request)),
            "prompt_token_ids": as_array(ids[:length]),
            "token_ids": as_array(ids[length:]),
            "logprobs": as_array(call.logprobs),
            "top_logprobs": as_array(alternatives, orjson.loads) if alternatives else None,
            "sampling_mask": call.sampling_masks() if call.masks else None,
            **self._experts(index, experts_start),
            "spans": {
                "replayed": session.replayed_spans(call),
                "cached": [(0, cached)] if cached else [],
                "forced": call.head.forced,
            },
        }

    def is_sampled_by(self, number: int, versions: Set[str]) -> bool:
        """Whether it has tokens to train on, and all are known to be of those weights."""
        found = set()
        for index in set(self.chains[number]) - self._unseen:
            forced = self.calls[index].head.forced
            for span in self._facts(index)["weight_versions"]:
                if not any(start <= span["start"] and span["end"] <= end for start, end in forced):
                    found.add(span["version"])
        return bool(found) and found <= versions

    def trajectory_size(self, number: int) -> int:
        """About its bytes."""
        chain = self.chains[number]
        size = _TOKEN_BYTES * self.calls[chain[-1]].length + self.experts_and_masks_size(chain)
        for index in chain:
            size += self._call_size(index) + _LOGPROB_BYTES * len(self.calls[index].logprobs)
        return size

    def trajectory(self, number: int) -> Json:
        chain = self.chains[number]
        calls = [self.calls[index] for index in chain]
        first, last = calls[0].head, calls[-1]
        seen = [self.calls[index] for index in chain if index not in self._unseen]
        targets = _targets_of(seen, last.length)
        facts = {index: self._facts(index) for index in chain}
        modes = {each["logprobs_mode"] for each in facts.values()}
        parent = first.place.parent
        return {
            "session": self._overview["id"],
            "key": self._overview["key"],
            "index": number,
            "model": first.facts["model"],
            "adapter": first.facts["adapter"],
            "token_ids": as_array(self._session.sequence(last)),
            "loss_mask": as_array(targets.loss_mask),
            "logprobs": as_array(targets.logprobs),
            "sampling_mask": _masks_of(calls) if any(call.masks for call in calls) else None,
            **self._experts(chain[-1]),
            "logprobs_mode": modes.pop() if len(modes) == 1 else None,
            "weight_versions": [
                span
                | {
                    side: span[side] + self.calls[index].head.prompt_length
                    for side in ("start", "end")
                }
                for index in chain
                for span in facts[index]["weight_versions"]
            ],
            "calls": [
                {
                    "index": index,
                    "start": self.calls[index].head.prompt_length,
                    "end": self.calls[index].length,
                    **{name: facts[index][name] for name in _OF_A_TRAJECTORYS_CALL},
                }
                for index in chain
            ],
            "parent_trajectory": None if parent is None else self._chain_of[parent],
            "parent_call": parent,
            "diverged_at": None if parent is None else first.place.shared,
            "images": last.head.facts["images"],
            "aborted": chain[-1] in self._aborted,
            "starts_midway": first.starts_midway,
            **self._rewards_of(chain),
            "group": self._overview["group"],
            "metadata": self._overview["metadata"],
        }

    def _rewards_of(self, chain: _Chain) -> Json:
        """Its last call's, or else the session's. An answer that nobody got does not hide them."""
        seen = [index for index in chain if index not in self._unseen]
        last = seen[-1] if seen and str(chain[-1]) not in self._call_rewards else chain[-1]
        own = rewards_of_call(self._call_rewards, last)
        shared = self._overview if seen and chain[-1] < self._rewarded_calls else NO_REWARDS
        return {
            "reward": shared["reward"] if own["reward"] is None else own["reward"],
            "rewards": own["rewards"] or shared["rewards"],
        }

    def _facts(self, index: int) -> Json:
        head = self.calls[index].head
        unknown = Policy().weight_versions(head.facts["output_tokens"])
        facts = _NOT_IN_FORMAT_1 | {"weight_versions": unknown} | head.facts
        facts |= rewards_of_call(self._call_rewards, index)
        facts["sampling"] = facts["sampling"] | self._sampling(head.sampling)
        return facts | ({"aborted": True, "finish_reason": None} if index in self._aborted else {})

    def _call(self, index: int) -> Json:
        parent, shared, follows = self.calls[index].head.place
        facts, difference = self._facts(index), self._session.difference(self.calls[index])
        return {
            "index": index,
            **facts,
            "spelled_by": self._speller(facts["model"], facts["tokenizer"]),
            "parent": parent,
            "shared_tokens": shared,
            "diverged_at": None if parent == follows else shared,
            "differs_in": difference and difference.part,
            "differs_at": difference and difference.position,
            "trajectory": self._chain_of[index],
        }

    def _find_speller(self, name: str, tokenizer: str | None) -> str | None:
        """A served model that has the call's tokenizer, if possible the one of that name."""
        for model in sorted(self._vocabularies, key=lambda model: model != name):
            vocabulary = self._vocabularies[model]
            if tokenizer == fingerprint(vocabulary):
                return model
            if tokenizer is None and model == name:  # In format 1, only its text can tell.
                call = next(call for call in self.calls if call.head.facts["model"] == name)
                ids = self._session.sequence(call)[:_TOKENS_SEARCHED]
                known = (id for id in ids if id < vocabulary.size)
                if self.summary.preview[:_PREVIEW_COMPARED] in vocabulary.decode_text(known):
                    return name
        return None
