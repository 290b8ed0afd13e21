"""The Jinja environment that Hugging Face chat templates are written for."""

import json
import re
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_ESCAPED_IN_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]+")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"}),
    LoopContext: frozenset({"first", "index", "index0", "last", "length"}),
}
"""Templates read these for every message, and the sandbox takes long to allow each."""


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training and changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return escape_non_ascii(text) if ensure_ascii else text


def escape_non_ascii(json_text: str) -> str:
    """Like `ensure_ascii`, but leaves marks as they are."""
    return _ESCAPED_IN_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], json_text)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def variable_names(tree: nodes.Template) -> set[str]:
    """Its own variables too: a template often gives a caller's variable a default."""
    return {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}


def string_constants(tree: nodes.Template) -> set[str]:
    return {const.value for const in tree.find_all(nodes.Const) if isinstance(const.value, str)}


class ChatEnvironment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.globals["raise_exception"] = _raise_exception
        self.filters["tojson"] = _to_json

    def with_marked_text(self, tree: nodes.Template, mark: Callable[[str], str]) -> Template:
        """Compiles a template, each of whose own strings first goes through `mark`."""
        for data in tree.find_all(nodes.TemplateData):
            data.data = mark(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = mark(constant.value)
        return self.from_string(tree)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        # Each rendering copies them, which takes long with Jinja's chain of two mappings.
        return {**self.globals, **(d or {})}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, at the price of an exception.
        if (kind := type(obj)) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):  # It has only the template's own.
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)
