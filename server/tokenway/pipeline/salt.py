"""The salt under which a request uses vLLM's prefix cache."""

import hashlib
import json
import re

from tokenway.pipeline.task import Scope

_ALLOWED_BY_VLLM = re.compile(r"[^@/\\\0]{1,128}")


def cache_salt(scope: Scope, own: str | None) -> str | None:
    """It depends on nothing but the key and the request, so every gateway finds the same."""
    owner = "" if scope.shares_prefix_cache else scope.owner
    if not (owner or scope.adapter) and (own is None or _ALLOWED_BY_VLLM.fullmatch(own)):
        return own
    parts = ["cache salt", owner, own, *filter(None, [scope.adapter])]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
