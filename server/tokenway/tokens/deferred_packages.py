"""Imports a package's modules without running its `__init__.py`, until a name in it is asked for.

That of `transformers`, and again that of `transformers.models`, reads the source of every model
to list their names. This is half of the time that loading a tokenizer takes, and few need the list.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


def defer(name: str) -> ModuleType:
    spec = find_spec(name)
    if not (spec and (loader := spec.loader)):
        raise ModuleNotFoundError(f"No module named {name!r}")
    package = sys.modules[name] = module_from_spec(spec)

    def find(attribute: str) -> Any:
        if PathFinder.find_spec(f"{name}.{attribute}", package.__path__):
            return import_module(f"{name}.{attribute}")
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        if (complete := sys.modules[name]) is not package:  # It has put another in its place.
            vars(package)["__getattr__"] = lambda attribute: getattr(complete, attribute)
        return getattr(complete, attribute)

    vars(package)["__getattr__"] = find
    return package
