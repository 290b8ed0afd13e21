"""The salt under which a request uses vLLM's prefix cache."""

import hashlib
import json
import re

_ALLOWED_BY_VLLM = re.compile(r"[^@/\\\0]{1,128}")


def cache_salt(owner: str, own: str | None) -> str | None:
    """It depends on nothing but the key and the request, so every gateway finds the same."""
    if not owner and (own is None or _ALLOWED_BY_VLLM.fullmatch(own)):
        return own
    return hashlib.sha256(json.dumps(["cache salt", owner, own]).encode()).hexdigest()
