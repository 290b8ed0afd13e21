"""../shared/families/run.py, with the makers' tokenizers and with no declaration at all."""

import json
from functools import lru_cache

import pytest

from tests.golden.cases import assert_is_the_makers_unless_it_loses_input
from tests.support import families, models
from tokenway.core.errors import InvalidRequest
from tokenway.core.registry import Registry
from tokenway.families import registries
from tokenway.formats import model_format, report
from tokenway.offline import ChatFormat
from tokenway.tokens import export
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.vocabulary import vocabulary_of

pytestmark = pytest.mark.golden
NEED_A_DECLARATION = {
    "llama-4": "its template wraps past calls in tokens that the model does not write",
    "smollm3": "its template writes no calls",
}
last_vocabulary = lru_cache(1)(vocabulary_of)
"""Neighbours share a tokenizer."""


def read_in_this_process(name, *_):
    """Thirty processes would each take seconds to import transformers."""
    facts, source = export.export(name, None, False, name, None)
    return ModelFiles(name, last_vocabulary(source.encode()), **json.loads(json.dumps(facts)))


@pytest.mark.parametrize("name", families.NAMES)
def test_the_runner_passes(name, monkeypatch):
    monkeypatch.setattr(model_format, "read_model_files", read_in_this_process)
    results = list(families.runner().run(families.FAMILIES / name, families.places()))
    assert {kind for kind, *_ in results} == {"prompts", "outputs"}
    assert [result for result in results if result[1] != "ok"] == []


def passes(model, name):
    runner, chat = families.runner(), ChatFormat(model, strict=True)
    checks = {"prompts": runner.prompt_result, "outputs": runner.output_result}
    try:
        return all(
            check(chat, lambda text: models.encode(model, text), case)[0] == "ok"
            for kind, check in checks.items()
            for case in families.cases(name, kind)
        )
    except InvalidRequest:
        return False


@pytest.mark.parametrize("name", families.NAMES)
def test_without_strict_a_prompt_differs_only_if_it_lost_input(name):
    for case in families.cases(name, "prompts"):
        assert_is_the_makers_unless_it_loses_input(families.on_bytes(name), case["request"], case)


def test_without_any_declaration_nearly_all_families_still_pass(monkeypatch):
    none = {"none": "tokenway.parsers.reasoning:NoReasoning"}
    monkeypatch.setattr(registries, "REASONING_PARSERS", Registry("", "no.plugins", none))
    monkeypatch.setattr(registries, "TOOL_PARSERS", Registry("", "no.plugins", {}))
    for name in registries.TEMPLATES:
        monkeypatch.setattr(registries.TEMPLATES[name], "reasoning_parser", None)
        monkeypatch.setattr(registries.TEMPLATES[name], "tool_call_parser", None)
    failing = {name for name in families.NAMES if not passes(families.build_on_bytes(name), name)}
    assert failing == NEED_A_DECLARATION.keys()
    assert len(families.NAMES) - len(failing) >= 20


@pytest.mark.parametrize("name", families.NAMES)
def test_a_declaration_fits_and_check_finds_nothing_unread(name):
    model = families.on_bytes(name)
    assert "inferred" not in (model.reasoning.name, model.calls.name)
    assert [warning for warning in report.warnings(model) if "read back" in warning] == []


@pytest.mark.parametrize("name", families.NAMES)
def test_vllms_parser_names_give_the_same_replies(name):
    assert passes(families.build_on_bytes(name, **families.spec(name)["vllm"]), name)
