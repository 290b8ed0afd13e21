"""Tokenizers that makers ship in a form of their own, converted by transformers.

Only `export.py` imports this, in its own process. None of a repository's code is run.
"""

import ast
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, pre_tokenizers

from tokenway.core.conversation import Json

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(upper: str, lower: str) -> str:
    return f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?|{_LEAD}{upper}+{lower}*{_CONTRACTION}?"


_HAN_APART = "|".join(
    [
        r"[\p{Han}]+",
        _cased_words(
            r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)
_O200K = "|".join(
    [
        _cased_words(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
_CL100K = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_KNOWN_PATTERNS = {"Han apart": _HAN_APART, "o200k": _O200K, "cl100k": _CL100K}
"""Those that cut a text more often come first."""
_PATTERN_OF_CLASS = {"TikTokenTokenizer": "Han apart"}
_PATTERN_NAMES = ("pat_str", "pattern", "pretokenize_regex")
_SAMPLED_TOKENS = 20_000
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")

Find = Callable[[str], Path | None]
"""A file of the repository, by name."""


class Converted(NamedTuple):
    tokenizer: Any
    origin: str


def from_tekken(path: Path) -> Converted:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    return Converted(convert_tekken_tokenizer(str(path), ""), f"converted from {path.name}")


def tekken_template(path: Path) -> str:
    """A tekken file names its version of the chat format, for which its maker writes a template."""
    from mistral_common.integrations.chat_templates.chat_templates import (
        convert_tokenizer_to_chat_template,
    )

    return str(convert_tokenizer_to_chat_template(path))


def from_tiktoken(path: Path, config: Json, find: Find) -> Converted:
    """The file holds only the ordinary tokens. `config` is the tokenizer's, and has the others."""
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # Its cache goes by path, and so outlives a changed file.
    pattern, reason = _pattern(config, find, lambda: TikTokenConverter.load_tiktoken_bpe(str(path)))
    tokenizer = TikTokenConverter(str(path), pattern).converted()
    declared = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}
    ids = range(tokenizer.get_vocab_size(), max(declared, default=0) + 1)
    tokens = [declared.get(id, {"content": f"<|reserved_token_{id}|>"}) for id in ids]
    tokenizer.add_tokens(
        [AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens]
    )
    for id, token in declared.items():
        if tokenizer.token_to_id(token["content"]) != id:
            raise ValueError(f"{token['content']} cannot have the id {id} beside {path.name}")
    roles = {role: config[role] for role in _ROLES if config.get(role)}
    texts = {role: t["content"] if isinstance(t, dict) else t for role, t in roles.items()}
    known = {role: text for role, text in texts.items() if tokenizer.token_to_id(text) is not None}
    wrapped = TokenizersBackend(tokenizer_object=tokenizer, **known)
    return Converted(wrapped, f"converted from {path.name}, with {reason}")


def _pattern(config: Json, find: Find, ranks: Callable[[], dict[bytes, int]]) -> tuple[str, str]:
    """What cuts a text into words, and how that is known. transformers assumes cl100k's."""
    code = config.get("auto_map", {}).get("AutoTokenizer") or [None]
    module = re.fullmatch(r"(\w+)\.\w+", code[0] or "")
    if module and (path := find(f"{module[1]}.py")) and (pattern := _stated_pattern(path)):
        # `{1,3}+` is possessive for tiktoken, but a repeated repeat for `tokenizers`.
        return re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern), f"the pattern in {path.name}"
    if name := _PATTERN_OF_CLASS.get(config.get("tokenizer_class", "")):
        return _KNOWN_PATTERNS[name], f"the pattern of {config['tokenizer_class']}"
    name = _best_fitting_pattern(list(ranks()))
    return _KNOWN_PATTERNS[name], f"a guessed pattern ({name}), as the repository states none"


def _stated_pattern(path: Path) -> str | None:
    """Reads `pat_str = "..."` or `pat_str = "|".join([...])` in a Python file."""
    try:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name(name)], value) if name.lower() in _PATTERN_NAMES:
                    if r"\p{" in (text := _literal_text(value)):
                        return text
    except (SyntaxError, ValueError):
        pass
    return None


def _literal_text(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [ast.List(parts)]):
            texts = list(map(_literal_text, parts))
            return separator.join(texts) if all(texts) else ""
    return ""


def _best_fitting_pattern(tokens: list[bytes]) -> str:
    """Training never merges across a cut, so a vocabulary's own pattern leaves its tokens whole."""
    sample = tokens[:: len(tokens) // _SAMPLED_TOKENS + 1]
    words = [word for token in sample if (word := token.decode(errors="ignore")).encode() == token]

    def cut_words(name: str) -> int:
        split = pre_tokenizers.Split(Regex(_KNOWN_PATTERNS[name]), "isolated")
        return sum(len(split.pre_tokenize_str(word)) > 1 for word in words)

    return min(_KNOWN_PATTERNS, key=cut_words)
