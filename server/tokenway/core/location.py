"""Where a model's files are."""

import re
from typing import NamedTuple

_QUANTISED = re.compile(r"(\w[\w.-]*/\w[\w.-]*):[\w+-]*[A-Z]\d[\w+-]*")


class Location(NamedTuple):
    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    tokenizer: str | None = None
    tokenizer_revision: str | None = None


def is_in_bucket(name: str) -> bool:
    return name.lower().startswith(("s3://", "gs://", "az://"))


def beside_gguf(name: str) -> str | None:
    """For `org/repository:Q4_K_M` or a .gguf file, the repository or the folder that holds it."""
    if found := _QUANTISED.fullmatch(name):
        return found[1]
    return (name.rpartition("/")[0] or ".") if name.endswith(".gguf") else None
