"""The reference families in ../shared/families, and their runner."""

import json
import runpy
import tarfile
from functools import cache
from types import SimpleNamespace

from tests.support import models
from tests.support.byte_models import byte_model

FAMILIES = models.SHARED / "families"
NAMES = sorted(spec.parent.name for spec in FAMILIES.glob("*/spec.json")) or ["missing"]


@cache
def runner():
    return SimpleNamespace(**runpy.run_path(str(FAMILIES / "run.py")))


def places():
    """Where the runner finds tokenizers, and builds the families' folders."""
    for base in ("qwen3", "deepseek-v4"):
        models.folder(base)
    scratch = models.scratch()
    return SimpleNamespace(bases=scratch, cache=scratch / "families", models=FAMILIES / "models")


def folder(name):
    return runner().build(FAMILIES / name, places())


def spec(name):
    return json.loads((FAMILIES / name / "spec.json").read_bytes())


def cases(name, kind):
    return list(map(json.loads, (FAMILIES / name / f"{kind}.jsonl").read_bytes().splitlines()))


@cache
def added_tokens(name):
    (path,) = (
        *FAMILIES.glob(f"models/{name}.tar.xz"),
        *models.SHARED.glob(f"models/{name}.tar.xz"),
    )
    with tarfile.open(path) as archive:
        tokenizer = json.load(archive.extractfile(f"{name}/tokenizer.json"))
    return {token["content"]: token["special"] for token in tokenizer["added_tokens"]}


def build_on_bytes(name, **options):
    """The family's template and control tokens, on a vocabulary of single bytes."""
    facts, template = spec(name), FAMILIES / name / "chat_template.jinja"
    tokens = facts.get("control_tokens") or added_tokens(facts["tokenizer"])
    return byte_model(
        {facts.get("rename", {}).get(text, text): special for text, special in tokens.items()},
        template.read_text("utf-8") if template.exists() else None,
        bos=facts["bos_token"],
        stops=[facts["eos_token"], *facts["stop_tokens"]],
        config=facts.get("config"),
        **options,
    )


on_bytes = cache(build_on_bytes)
