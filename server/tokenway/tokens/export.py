"""A program that prints a model's tokenizer and configuration, for `export_process.py`.

`AutoTokenizer` is the authority on a tokenizer, but importing it also imports torch if that is
installed: 500 MB and seconds that a gateway has no use for. So it runs here, and then exits.
"""

import gc
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson

from tokenway.tokens.deferred_packages import defer

_PLAIN = "--plain"


def export(
    model: str,
    revision: str | None,
    trust_remote_code: bool,
    tokenizer_name: str,
    tokenizer_revision: str | None,
) -> tuple[dict[str, Any], str]:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    def find(name: str, model: str, revision: str | None) -> Path | None:
        """None only for a file that is known not to exist: its stop ids would go unnoticed."""
        if Path(model).is_dir():
            return path if (path := Path(model, name)).exists() else None
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the client tells a missing file.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            is_known_missing = try_to_load_from_cache(model, name, revision=revision) is not None
            if is_known_missing or constants.HF_HUB_OFFLINE:
                return None
            raise OSError(
                f"the hub cannot be reached for {name}. Try again, or set HF_HUB_OFFLINE=1 to go "
                "by the files that are in the cache."
            ) from None

    def read(name: str, source: tuple[str, str | None] = (model, revision)) -> Any:
        try:
            return json.loads(path.read_bytes()) if (path := find(name, *source)) else {}
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None

    def find_optional(name: str) -> Path | None:
        with suppress(OSError):
            return find(name, tokenizer_name, tokenizer_revision)
        return None

    tokenizer_config = read("tokenizer_config.json", (tokenizer_name, tokenizer_revision))
    if converted := _convert(tokenizer_config, find_optional):
        tokenizer, origin = converted
        path = find("chat_template.jinja", tokenizer_name, tokenizer_revision)
        templates = path.read_text("utf-8") if path else tokenizer_config.get("chat_template")
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
    else:
        tokenizer, origin = _load(tokenizer_name, tokenizer_revision, trust_remote_code), ""
        templates = tokenizer.chat_template
    config = read("config.json") or (read("params.json") if converted else {})
    if "vision_config" in config:
        templates = read("chat_template.json").get("chat_template") or templates
    if not templates and (path := find_optional("tekken.json")):
        from tokenway.tokens.converters import tekken_template

        templates = tekken_template(path)
    modules = []
    # A chat model that was cached without this file must still start while the hub is down.
    with suppress(OSError):
        modules = read("modules.json")
    facts = {
        "config": config,
        "generation_config": read("generation_config.json"),
        "tokenizer_origin": origin,
        "tokenizer_class": type(tokenizer).__name__,
        "special_tokens": tokenizer.special_tokens_map,
        "asks_for_bos": bool(tokenizer_config.get("add_bos_token")),
        "templates": {"default": templates} if isinstance(templates, str) else templates or {},
        "response_template": tokenizer_config.get("response_template"),
        "longest_input": tokenizer.model_max_length,
        "sentence_modules": [module["type"].rpartition(".")[2] for module in modules],
        "sentence_config": read("sentence_bert_config.json") if modules else {},
    }
    return facts, tokenizer.backend_tokenizer.to_str()


def _convert(config: dict[str, Any], find: Callable[[str], Path | None]) -> tuple[Any, str] | None:
    """The tokenizer and where it came from, if its maker ships it in a form of its own."""
    if find("tokenizer.json") and "auto_map" not in config:
        return None
    from tokenway.tokens import converters

    if path := find("tiktoken.model"):
        return converters.from_tiktoken(path, config, find)
    return converters.from_tekken(path) if (path := find("tekken.json")) else None


def _load(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    # With mistral_common in sight, AutoTokenizer picks a class that has no Jinja template.
    sys.modules["mistral_common"] = None  # type: ignore[assignment]
    from transformers.models.auto.tokenization_auto import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code
    )
    del sys.modules["mistral_common"]
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json, tekken.json or tiktoken.model")
    return tokenizer


def with_short_merges(source: str) -> bytes:
    """A tokenizer.json with each merge as one string, which is read in half the time of a pair."""
    tokenizer = orjson.loads(source)
    merges = [" ".join(pair) for pair in tokenizer["model"].get("merges", ())]
    # `tokenizers` splits such a string at its space, and skips the first line of a merges.txt.
    if not merges or any(merge.count(" ") > 1 or merge.startswith("#version") for merge in merges):
        return source.encode()
    tokenizer["model"]["merges"] = merges
    return orjson.dumps(tokenizer)


def main() -> None:
    gc.disable()
    arguments = json.loads(sys.argv[1])
    result, sys.stdout = sys.stdout.buffer, sys.stderr
    is_plain = arguments["trust_remote_code"] or _PLAIN in sys.argv[2:]
    if not arguments["trust_remote_code"]:
        sys.modules["torch"] = None  # type: ignore[assignment]
    if not is_plain:
        vars(defer("transformers"))["__version__"] = version("transformers")
        defer("transformers.models")
    try:
        facts, tokenizer = export(**arguments)
    except (OSError, ValueError) as error:
        sys.exit(" ".join(str(error).split()))
    except Exception:
        if is_plain:
            raise
        # Another release of transformers may rely on what its `__init__.py` does.
        os.execv(sys.executable, [*sys.orig_argv, _PLAIN])
    result.write(b"%b\n%b" % (json.dumps(facts).encode(), with_short_merges(tokenizer)))
    result.flush()
    os._exit(0)  # Tearing down transformers takes a noticeable part of the start-up.


if __name__ == "__main__":
    main()
