"""Files that people write by hand: plain text, and YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from tokenway.config.values import MIB
from tokenway.core.errors import SetupError

_MOST_BYTES = 4 * MIB
_FALSE_SPACE = re.compile(r"^ *\xa0|[:-]\xa0", re.MULTILINE)
"""Text that is copied from a web page has them."""


def read_text(path: Path) -> str:
    """Raises `OSError` too. UTF-16 without its mark decodes as UTF-8, but is full of NULs."""
    try:
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise SetupError(f"{path} is over the limit of {_MOST_BYTES // MIB} MiB.")
        text = read_text(path)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        raise SetupError(f"{path}, {_explain(error, text)}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = getattr(error, "reason", "a bad value")
        raise SetupError(f"{path} is not valid YAML ({cause}).") from None


def typed(value: Any) -> Any:
    """With numbers and booleans as YAML reads them, for values whose type we do not know."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return value.value if isinstance(value, _Scalar) else value


class _Scalar(str):
    """As it was written, since YAML makes 1.1 of the revision `1.10` and 83 of the key `0123`."""

    value: Any


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # YAML would keep the second and say nothing.
                    problem = f"`{key.value}` is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _scalar(loader: yaml.SafeLoader, node: yaml.Node) -> _Scalar:
    scalar = _Scalar(node.value)
    is_date = node.tag.endswith("timestamp")
    scalar.value = (
        node.value if is_date else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    )
    return scalar


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _scalar)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, str(error.problem)
    if found := _FALSE_SPACE.search(text):
        line = text.count("\n", 0, found.end()) + 1
        problem = "YAML takes no no-break space here; type a plain one"
    elif "alias" in f"{problem} {error.context}":
        problem = "a value that starts with * needs quotes, unless it names an anchor"
    elif "\\t" in problem:
        problem = "YAML takes no tab here; use spaces"
    return f"line {line}: {problem}"
