"""Imports transformers' tokenizers without running that package's `__init__.py`.

It reads the source of every model to list their names, and so does that of `transformers.models`:
a fifth of a gateway's start. Here each runs only when a name cannot be found without it.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

KNOWN_RELEASES = ("5.25.",)
"""Add one when tests/tokens/test_export.py passes with it. Any other is imported as usual."""


def defer_listing() -> None:
    """Call it before transformers is imported."""
    if (release := version("transformers")).startswith(KNOWN_RELEASES):
        vars(_deferred("transformers"))["__version__"] = release
        _deferred("transformers.models")


def _deferred(name: str) -> ModuleType:
    spec = find_spec(name)
    if not (spec and (loader := spec.loader)):
        raise ModuleNotFoundError(f"No module named {name!r}")
    package = sys.modules[name] = module_from_spec(spec)

    def find(attribute: str) -> Any:
        if _exists(name, attribute):
            return import_module(f"{name}.{attribute}")
        for module in _usual_modules(attribute) if name == "transformers" else ():
            if attribute in vars(module):
                return vars(module)[attribute]
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        if (complete := sys.modules[name]) is not package:  # It has put another in its place.
            vars(package)["__getattr__"] = lambda attribute: getattr(complete, attribute)
        return getattr(complete, attribute)

    vars(package)["__getattr__"] = find
    return package


def _exists(package: str, module: str) -> bool:
    return bool(PathFinder.find_spec(f"{package}.{module}", import_module(package).__path__))


def _usual_modules(attribute: str) -> Iterator[ModuleType]:
    """Where a tokenizer class of this name is defined, if it is named as most are."""
    model, is_tokenizer, _ = attribute.lower().partition("tokenizer")
    if not (model and is_tokenizer):
        return
    package, module = f"transformers.models.{model}", f"tokenization_{model}"
    if model == "pretrained":
        yield import_module("transformers.tokenization_python")
        yield import_module("transformers.tokenization_utils_tokenizers")
    elif _exists("transformers.models", model) and _exists(package, module):
        yield import_module(f"{package}.{module}")
