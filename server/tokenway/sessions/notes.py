"""The rewards, the group and the metadata that are attached to a session."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.long_json import dumps
from tokenway.sessions.session import Summary

_MOST_BYTES = 64 * 1024
_Reward = Annotated[float | None, Field(strict=True)]
_NO_NOTES: Json = {
    "reward": None,
    "rewards": {},
    "rewarded_calls": None,
    "group": None,
    "metadata": {},
}


class SessionNotes(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    reward: _Reward = None
    """It is for the calls so far. Null removes it."""
    rewards: dict[str, _Reward] | None = None
    """Further rewards, merged by name. Null removes a name, or all of them."""
    group: str | None = Field(default=None, min_length=1, max_length=128)
    """A name for the sessions that are to be compared. Null removes it."""
    metadata: dict[str, Any] | None = None
    """It is merged by name. Null removes a name, or all of them."""


def read_notes(stored: bytes) -> Json:
    return _NO_NOTES | (from_json(stored) if stored else {})


def is_rewarded(row: Json) -> bool:
    """For a session or a trajectory."""
    return row["reward"] is not None or bool(row["rewards"])


def changed_notes(change: Json, stored: bytes, summary: Summary) -> bytes:
    """`change` is a valid `SessionNotes`, with its nulls."""
    notes = read_notes(stored)
    for name, value in change.items():
        if name in ("rewards", "metadata"):
            merged = {} if value is None else notes[name] | value
            value = {key: item for key, item in merged.items() if item is not None}
            if len(dumps(value)) > _MOST_BYTES:
                raise InvalidRequest(
                    f"A session's {name} may take {_MOST_BYTES} bytes as JSON.", name
                )
        notes[name] = value
    notes["reward"] = None if notes["reward"] is None else float(notes["reward"])
    notes["rewards"] = {name: float(value) for name, value in notes["rewards"].items()}
    given = [change.get("reward"), *(change.get("rewards") or {}).values()]
    if any(value is not None for value in given):
        notes["rewarded_calls"] = summary.call_count
    elif not is_rewarded(notes):
        notes["rewarded_calls"] = None
    return dumps({name: value for name, value in notes.items() if value != _NO_NOTES[name]})
