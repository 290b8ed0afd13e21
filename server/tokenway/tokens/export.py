"""A program that prints a model's tokenizer and configuration, for `files.py`.

`AutoTokenizer` is the authority on a tokenizer, but importing it also imports torch if that is
installed: 500 MB and seconds that a gateway has no use for. So it runs here, and then exits.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def export(model: str, revision: str | None, trust_remote_code: bool) -> tuple[dict[str, Any], str]:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    def read(name: str) -> Any:
        path = cached_file(
            model,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return json.loads(Path(path).read_bytes()) if path else {}

    tokenizer = AutoTokenizer.from_pretrained(
        model, revision=revision, trust_remote_code=trust_remote_code
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json")
    config = read("config.json")
    templates = tokenizer.chat_template
    if "vision_config" in config:
        templates = read("chat_template.json").get("chat_template") or templates
    facts = {
        "config": config,
        "generation_config": read("generation_config.json"),
        "tokenizer_class": type(tokenizer).__name__,
        "special_tokens": tokenizer.special_tokens_map,
        "asks_for_bos": bool(read("tokenizer_config.json").get("add_bos_token")),
        "templates": {"default": templates} if isinstance(templates, str) else templates or {},
    }
    return facts, tokenizer.backend_tokenizer.to_str()


def main() -> None:
    model, revision, trust_remote_code = json.loads(sys.argv[1])
    result, sys.stdout = sys.stdout.buffer, sys.stderr
    # With mistral_common in sight, AutoTokenizer picks a class that has no Jinja template.
    for module in ["mistral_common"] + ([] if trust_remote_code else ["torch"]):
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        facts, tokenizer = export(model, revision, trust_remote_code)
    except (OSError, ValueError) as error:
        sys.exit(" ".join(str(error).split()))
    result.write(f"{json.dumps(facts)}\n{tokenizer}".encode())
    result.flush()
    os._exit(0)  # Tearing down transformers takes a noticeable part of the start-up.


if __name__ == "__main__":
    main()
