"""A program that prints a model's tokenizer and configuration, for `export_process.py`.

`AutoTokenizer` is the authority on a tokenizer, but importing it also imports torch if that is
installed: 500 MB and seconds that a gateway has no use for. So it runs here, and then exits.
"""

import gc
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import orjson

from tokenway.tokens.remote import has_cached_weights, is_refusal, verifier_of, within_reach
from tokenway.tokens.transformers_import import defer_listing

_ESSENTIAL = ("config.json", "generation_config.json")


def export(
    model: str,
    revision: str | None,
    trust_remote_code: bool,
    tokenizer_name: str,
    tokenizer_revision: str | None,
    *,
    is_refused: bool = False,
) -> tuple[dict[str, Any], str]:
    """With `is_refused`, the client is offline only because the hub has denied access."""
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
            is_in_doubt = (
                is_refused and name in _ESSENTIAL and not has_cached_weights(model, revision)
            )
            if is_known_missing or (constants.HF_HUB_OFFLINE and not is_in_doubt):
                return None
            raise OSError(
                f"the hub cannot be reached for {name}. Try again, or set HF_HUB_OFFLINE=1 to go "
                "by the files that are in the cache."
            ) from None

    def read(name: str, source: tuple[str, str | None] | None = None) -> Any:
        source = source or (model, revision)
        try:
            return json.loads(path.read_bytes()) if (path := find(name, *source)) else {}
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None

    def find_optional(name: str) -> Path | None:
        with suppress(OSError):
            return find(name, tokenizer_name, tokenizer_revision)
        return None

    config = read("config.json")
    if verifier := verifier_of(config):  # vLLM keeps the revision, so the engine loads that one.
        model, tokenizer_name = verifier, verifier if tokenizer_name == model else tokenizer_name
        config = read("config.json")
    tokenizer_config = read("tokenizer_config.json", (tokenizer_name, tokenizer_revision))
    if converted := _convert(tokenizer_config, find_optional):
        tokenizer, origin = converted
        path = find("chat_template.jinja", tokenizer_name, tokenizer_revision)
        templates = path.read_text("utf-8") if path else tokenizer_config.get("chat_template")
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
    else:
        tokenizer = _load(tokenizer_name, tokenizer_revision, trust_remote_code)
        templates, origin = tokenizer.chat_template, ""
    config = config or (read("params.json") if converted else {})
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
        "verifier": verifier,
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


def _export_or_go_by_cache(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from huggingface_hub import constants

    try:
        return export(**arguments)
    except OSError as error:
        if not is_refusal(error):
            raise
        constants.HF_HUB_OFFLINE = True
        try:
            return export(**arguments, is_refused=True)
        except (OSError, ValueError):
            raise OSError(
                f"the hub denies access, and not all of its files are in the cache. Set HF_TOKEN "
                f"to a token that may read it. The hub says: {error}"
            ) from None


def _export_from_anywhere(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    with ExitStack() as stack:
        names = {arguments["model"], arguments["tokenizer_name"]}
        places = {name: stack.enter_context(within_reach(name)) for name in names}
        arguments = arguments | {key: places[arguments[key]] for key in ("model", "tokenizer_name")}
        if not arguments["trust_remote_code"]:  # A repository's code may import anything.
            # Object storage may have needed torch already.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
            defer_listing()
        return _export_or_go_by_cache(arguments)


def _with_joined_merges(source: str) -> str:
    """In a tokenizer.json, a merge may be one string. As pairs, they cost a gateway 20 MB more."""
    content = orjson.loads(source)
    merges = [" ".join(pair) for pair in content["model"].get("merges", ())]
    if not merges or any(m.count(" ") > 1 or m.startswith("#version") for m in merges):
        return source
    content["model"]["merges"] = merges
    return orjson.dumps(content).decode()


def main() -> None:
    gc.disable()
    arguments = json.loads(sys.argv[1])
    result, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        facts, tokenizer = _export_from_anywhere(arguments)
    except (OSError, ValueError) as error:
        sys.exit(" ".join(str(error).split()))
    result.write(f"{json.dumps(facts)}\n{_with_joined_merges(tokenizer)}".encode())
    result.flush()
    os._exit(0)  # Tearing down transformers takes a noticeable part of the start-up.


if __name__ == "__main__":
    main()
