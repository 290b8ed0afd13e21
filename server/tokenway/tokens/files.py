"""What a model folder or hub repository says, without its weights."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.tokens import export
from tokenway.tokens.guard import Guard
from tokenway.tokens.vocabulary import Vocabulary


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

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.vocabulary)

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
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> ModelFiles:
    # -P keeps this package's modules from shadowing others of the same name.
    arguments = json.dumps([model, revision, trust_remote_code])
    command = [sys.executable, "-P", export.__file__, arguments]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"Cannot load the tokenizer of {model!r}: {cause}")
    facts, _, tokenizer = result.stdout.partition(b"\n")
    return ModelFiles(model, Vocabulary(Tokenizer.from_buffer(tokenizer)), **json.loads(facts))
