"""What to say of an upstream that is not vLLM."""

_VLLM = (None, "vllm", "vllm-frontend-rs")
_KNOWN = {
    "llamacpp": "llama.cpp",
    "sglang": "SGLang",
    "library": "Ollama",
    "tokenway": "another tokenway",
}


def what_else(owned_by: object) -> str | None:
    """For a replica that failed its first check. A proxy of vLLM may pass under any name."""
    if owned_by in _VLLM:
        return None
    name = _KNOWN.get(str(owned_by))
    kind = f"{name}, not vLLM" if name else f"not vLLM (its models are owned by {owned_by!r})"
    return f"The replica is {kind}. --upstream takes `vllm serve`, which works on token ids."
