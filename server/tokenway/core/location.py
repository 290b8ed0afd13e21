"""Where a model's files are."""

from typing import NamedTuple


class Location(NamedTuple):
    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
