"""What a trainer attaches: rewards to a session or a call, and a group and metadata."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.long_json import dumps
from tokenway.sessions.session import Sampled, Summary

_MOST_BYTES = 64 * 1024
_MOST_BYTES_FOR_CALLS = 1 << 20
_Reward = Annotated[float | None, Field(strict=True)]
NO_REWARDS: Json = {"reward": None, "rewards": {}}
SAMPLED = "sampled"
"""Kept beside a reward: the weights that earned it. So summing up a run reads no call."""
_NO_NOTES: Json = {
    "reward": None,
    "rewards": {},
    "rewarded_calls": None,
    "has_call_rewards": False,
    "group": None,
    "metadata": {},
    SAMPLED: [],
}


class Rewards(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    reward: _Reward = None
    """A session's is for the calls so far. Null removes it."""
    rewards: dict[str, _Reward] | None = None
    """Further rewards, merged by name. Null removes a name, or all of them."""


class SessionNotes(Rewards):
    """What is left out stays as it is."""

    group: str | None = Field(default=None, min_length=1, max_length=128)
    """A name for the sessions that are to be compared. Null removes it."""
    metadata: dict[str, Any] | None = None
    """It is merged by name. Null removes a name, or all of them."""
    closed: bool | None = Field(default=None, strict=True)
    """True closes the session for good. It then takes no more calls."""


def read_notes(stored: bytes) -> Json:
    return _NO_NOTES | (from_json(stored) if stored else {})


def is_rewarded(row: Json) -> bool:
    """For a session, a call or a trajectory."""
    return row["reward"] is not None or bool(row["rewards"])


def read_call_rewards(stored: bytes) -> dict[str, Json]:
    """By the call's index, for those that have any."""
    return from_json(stored) if stored else {}


def rewards_of_call(by_call: dict[str, Json], index: int) -> Json:
    own = by_call.get(str(index), NO_REWARDS)
    return {name: own[name] for name in NO_REWARDS}


def changed_notes(stored: bytes, change: Json, summary: Summary) -> bytes:
    """`change` is a valid `SessionNotes`, with its nulls."""
    notes = _merged(read_notes(stored), change)
    given = [change.get("reward"), *(change.get("rewards") or {}).values()]
    if any(value is not None for value in given):
        notes |= {"rewarded_calls": summary.call_count, SAMPLED: list(summary.sampled)}
    elif not is_rewarded(notes):
        notes |= {"rewarded_calls": None, SAMPLED: []}
    return _dump_notes(notes)


def changed_call_rewards(
    notes: bytes, stored: bytes, index: int, sampled: Sampled, change: Json
) -> tuple[bytes, bytes]:
    """The session's notes and its calls' rewards. `change` is a valid `Rewards`, with its nulls."""
    by_call = read_call_rewards(stored)
    if is_rewarded(own := _merged(by_call.pop(str(index), NO_REWARDS), change)):
        by_call[str(index)] = own | {SAMPLED: [sampled]}
    if len(changed := dumps(by_call)) > _MOST_BYTES_FOR_CALLS:
        raise InvalidRequest(
            f"The rewards of a session's calls may take {_MOST_BYTES_FOR_CALLS} bytes as JSON.",
            "rewards",
        )
    return _dump_notes(read_notes(notes) | {"has_call_rewards": bool(by_call)}), changed


def _merged(old: Json, change: Json) -> Json:
    notes = dict(old)
    for name in change.keys() & old.keys():
        value = change[name]
        if name in ("rewards", "metadata"):
            merged = {} if value is None else old[name] | value
            value = {key: item for key, item in merged.items() if item is not None}
            if len(dumps(value)) > _MOST_BYTES:
                raise InvalidRequest(f"`{name}` may take {_MOST_BYTES} bytes as JSON.", name)
        notes[name] = value
    notes["reward"] = None if notes["reward"] is None else float(notes["reward"])
    notes["rewards"] = {name: float(value) for name, value in notes["rewards"].items()}
    return notes


def _dump_notes(notes: Json) -> bytes:
    return dumps({name: value for name, value in notes.items() if value != _NO_NOTES[name]})
