"""The reward and the metadata that are attached to a session."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.long_json import dumps

_MOST_METADATA_BYTES = 64 * 1024


class SessionNotes(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    reward: float | None = Field(default=None, strict=True)
    """Null removes it."""
    metadata: dict[str, Any] | None = None
    """It is merged by name. Null removes a name, or all of them."""


def read_notes(stored: bytes) -> Json:
    return dict(from_json(stored)) if stored else {"reward": None, "metadata": {}}


def changed_notes(stored: bytes, change: Json) -> bytes:
    """`change` is a valid `SessionNotes`, with its nulls."""
    notes = read_notes(stored)
    if "reward" in change:
        notes["reward"] = None if change["reward"] is None else float(change["reward"])
    if "metadata" in change:
        merged = {} if change["metadata"] is None else notes["metadata"] | change["metadata"]
        notes["metadata"] = {name: value for name, value in merged.items() if value is not None}
    if len(dumps(notes["metadata"])) > _MOST_METADATA_BYTES:
        raise InvalidRequest(
            f"A session's metadata may take {_MOST_METADATA_BYTES} bytes as JSON.", "metadata"
        )
    return dumps(notes)
