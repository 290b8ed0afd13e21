"""What a model folder or hub repository says, without its weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.core.location import Location, beside_gguf, is_in_bucket
from tokenway.tokens.export_process import run_export
from tokenway.tokens.guard import Guard
from tokenway.tokens.vocabulary import Vocabulary, shared, vocabulary_of

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    vocabulary: Vocabulary
    config: Json
    generation_config: Json
    tokenizer_class: str
    special_tokens: dict[str, Any]
    """`bos_token`, `eos_token` and the like, as templates know them."""
    asks_for_bos: bool
    templates: dict[str, str]
    """Jinja sources by name; most models have only `default`."""
    tokenizer_origin: str = ""
    """How it was converted, where the repository has no tokenizer.json."""
    longest_input: int | None = None
    """As the tokenizer has it. Many say 1e30."""
    sentence_modules: Sequence[str] = ()
    """The kinds of module in a sentence-transformers model, such as `Pooling`."""
    sentence_config: Json = field(default_factory=dict)
    response_template: Any = None
    """How to parse the model's output, where its tokenizer's config says so."""
    verifier: str | None = None
    """Where the name is a speculator's: the model that it drafts for, whose files these are."""

    @cached_property
    def guard(self) -> Guard:
        return shared(Guard, self.vocabulary)

    def setting(self, key: str) -> Any:
        """A value of config.json, where vision models keep it one level down."""
        return (self.config.get("text_config") or {}).get(key, self.config.get(key))

    def special_id(self, role: str) -> int | None:
        text = self.special_tokens.get(role)
        return self.vocabulary.tokenizer.token_to_id(text) if text else None

    @property
    def is_vision_model(self) -> bool:
        return "vision_config" in self.config


def read_model_files(
    model: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: str | None = None,
    tokenizer_revision: str | None = None,
) -> ModelFiles:
    for name in filter(None, (model, tokenizer)):
        _check_is_somewhere(name)
    location = Location(model, revision, trust_remote_code, tokenizer, tokenizer_revision)
    facts, _, source = run_export(location).partition(b"\n")
    return ModelFiles(model, vocabulary_of(source), **json.loads(facts))


def _check_is_somewhere(name: str) -> None:
    """The hub's client would call a mistyped folder a badly formed repository id."""
    path = Path(name)
    if path.is_dir() or (_HUB_NAME.fullmatch(name) and not path.exists()) or is_in_bucket(name):
        return
    if (home := beside_gguf(name)) and (path.is_file() or _HUB_NAME.fullmatch(home)):
        return
    if path.exists():
        raise SetupError(f"{name} is a file. Name the model's folder.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    guesses = get_close_matches(path.name, siblings, n=1)
    hint = f" Did you mean {path.parent / guesses[0]}?" if guesses else ""
    raise SetupError(f"There is no folder {name}, and that is no name of a hub model.{hint}")
