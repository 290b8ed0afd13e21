"""Sessions, calls and trajectories as JSON. Long arrays are made only as they are written."""

from collections.abc import Mapping
from functools import cache, cached_property

import orjson
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.gateway.sessions.notes import read_notes
from tokenway.gateway.sessions.session import Session, Summary
from tokenway.gateway.sessions.storage import NOTES, SUMMARY, read_summary
from tokenway.gateway.sessions.trajectories import Chain, chains_of, targets_of
from tokenway.protocols.long_json import LargeItems, as_array

_CALL_BYTES = 1000
_TOKEN_BYTES, _LOGPROB_BYTES = 13, 20


def overview(summary: Summary, notes: bytes) -> Json:
    shown = {name: v for name, v in summary._asdict().items() if name not in ("date", "last_call")}
    return {"id": summary.id, "object": "session", **shown, **read_notes(notes)}


def stored_overview(parts: Mapping[str, bytes]) -> Json:
    return overview(read_summary(parts[SUMMARY]), parts.get(NOTES, b""))


class SessionView:
    """A session as it was at one moment. Its methods only compute."""

    def __init__(self, session: Session, summary: Summary, notes: bytes) -> None:
        self._session = session
        self._overview = overview(summary, notes)
        self._sampling = cache(lambda node: from_json(session.requests.json([node]))["sampling"])
        self.calls = session.calls[: summary.call_count]
        self.size = summary.bytes

    @cached_property
    def chains(self) -> list[Chain]:
        return chains_of(self.calls)

    @cached_property
    def _chain_of(self) -> dict[int, int]:
        return {index: number for number, chain in enumerate(self.chains) for index in chain}

    def whole_size(self) -> int:
        """About the bytes of `whole`."""
        size = cache(lambda node: len(self._session.requests.json([node])))
        return sum(_CALL_BYTES + size(call.head.sampling) for call in self.calls)

    def whole(self) -> Json:
        calls = LargeItems(map(self._call, range(len(self.calls))))
        return self._overview | {"trajectory_count": len(self.chains), "calls": calls}

    def call_with_tokens(self, index: int) -> Json:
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
            "spans": {
                "replayed": session.replayed_spans(call),
                "cached": [(0, cached)] if cached else [],
                "forced": call.head.forced,
            },
        }

    def trajectory_size(self, number: int) -> int:
        """About its bytes."""
        chain = [self.calls[index] for index in self.chains[number]]
        own = sum(_CALL_BYTES + _LOGPROB_BYTES * len(call.logprobs) for call in chain)
        return own + _TOKEN_BYTES * chain[-1].length

    def trajectory(self, number: int) -> Json:
        chain = {index: self.calls[index] for index in self.chains[number]}
        calls = list(chain.values())
        first, last, targets = calls[0].head, calls[-1], targets_of(calls)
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
            "calls": [
                {
                    "index": index,
                    "start": call.head.prompt_length,
                    "end": call.length,
                    "finish_reason": call.head.facts["finish_reason"],
                    "aborted": call.is_aborted,
                }
                for index, call in chain.items()
            ],
            "parent_trajectory": None if parent is None else self._chain_of[parent],
            "parent_call": parent,
            "diverged_at": None if parent is None else first.place.shared,
            "images": last.head.facts["images"],
            "aborted": last.is_aborted,
            "starts_midway": first.starts_midway,
            "reward": self._overview["reward"],
            "metadata": self._overview["metadata"],
        }

    def _call(self, index: int) -> Json:
        head = self.calls[index].head
        parent, shared, follows = head.place
        return {
            "index": index,
            **head.facts,
            "sampling": head.facts["sampling"] | self._sampling(head.sampling),
            "parent": parent,
            "shared_tokens": shared,
            "diverged_at": None if parent == follows else shared,
            "trajectory": self._chain_of[index],
        }
