"""The single-turn cases of the Berkeley Function Calling Leaderboard, and its verdict on a reply.

The cases, their answers and the checker are the work of the Gorilla team at UC Berkeley and of its
contributors, under the Apache License 2.0. They come from the wheel `bfcl-eval`, which is installed
on first use. Requests are built, and calls are read, as its handler for OpenAI's chat API does.
"""

import json
import random
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from uv import find_uv_bin

from tests.support.outside import INSTALLS, check

VERSION = "2026.3.23"
_PACKAGES = (f"bfcl-eval=={VERSION}", "filelock==3.20.0", "tenacity==9.2.1")
_MODEL = "any"
# These import every vendor's SDK, and parsers for models that write their calls as source code.
_STAND_INS = {
    "constants.model_config": {
        "MODEL_CONFIG_MAPPING": {_MODEL: SimpleNamespace(underscore_to_dot=True)}
    },
    "model_handler.parser.java_parser": {"parse_java_function_call": None},
    "model_handler.parser.js_parser": {"parse_javascript_function_call": None},
}


@cache
def _install() -> None:
    folder = INSTALLS / f"bfcl-{VERSION}"
    flags = ["--no-deps", "--python", sys.executable, "--target", folder]
    check(find_uv_bin(), "pip", "install", *flags, *_PACKAGES)
    sys.path.append(str(folder))
    for name, contents in _STAND_INS.items():
        sys.modules[f"bfcl_eval.{name}"] = SimpleNamespace(**contents)


def _module(name: str) -> Any:
    _install()
    return import_module(f"bfcl_eval.{name}")


@dataclass(frozen=True)
class Case:
    id: str
    category: str
    messages: list[dict]
    tools: list[dict]
    functions: list[dict]
    """The tools as the checker reads them, with the types of Python, Java or JavaScript."""
    answer: list[dict] | None
    """The right values of each call. None where it only counts whether there is a call."""

    def fault_in(self, calls: list[dict]) -> str | None:
        """Why these calls, each with a `name` and `arguments`, are wrong, if they are."""
        utils = _module("utils")
        try:
            decoded = [{call["name"]: json.loads(call["arguments"])} for call in calls]
        except (TypeError, ValueError):
            decoded = None
        has_calls = not utils.is_empty_output(decoded)
        if "irrelevance" in self.category:
            return "It calls a tool, though none fits." if has_calls else None
        if not has_calls:
            return "A call's arguments are no JSON object." if calls else "It makes no call."
        if self.answer is None:
            return None
        languages = _module("constants.enums").Language
        language = {"simple_java": languages.JAVA, "simple_javascript": languages.JAVASCRIPT}
        verdict = _module("eval_checker.ast_eval.ast_checker").ast_checker(
            self.functions,
            decoded,
            self.answer,
            language.get(self.category, languages.PYTHON),
            self.category,
            _MODEL,
        )
        return None if verdict["valid"] else " ".join(map(str, verdict["error"]))


def categories() -> list[str]:
    return _module("constants.category_mapping").SINGLE_TURN_CATEGORY


def cases_of(category: str) -> list[Case]:
    utils = _module("utils")
    shown = utils.load_dataset_entry(category)
    checked = utils.load_dataset_entry(category, include_language_specific_hint=False)
    if utils.is_relevance_or_irrelevance(category):
        answers = [None] * len(shown)
    else:
        answers = [entry["ground_truth"] for entry in utils.load_ground_truth_entry(category)]
    return [
        Case(own["id"], category, own["question"][0], _tools(own), plain["function"], answer)
        for own, plain, answer in zip(shown, checked, answers, strict=True)
    ]


def _tools(entry: dict) -> list[dict]:
    return _module("model_handler.utils").convert_to_tool(
        entry["function"],
        _module("constants.type_mappings").GORILLA_TO_OPENAPI,
        _module("constants.enums").ModelStyle.OPENAI_COMPLETIONS,
    )


def shuffled(seed: int) -> list[Case]:
    """All cases, in an order whose every start has each category in proportion to its size.

    So a larger sample holds a smaller one, and can go on from its replies.
    """
    placed = []
    for category in categories():
        cases = cases_of(category)
        random.Random(f"{seed} {category}").shuffle(cases)
        placed += [(rank / len(cases), case) for rank, case in enumerate(cases)]
    return [case for _, case in sorted(placed, key=lambda pair: pair[0])]
