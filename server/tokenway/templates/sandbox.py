"""The Jinja environment that Hugging Face chat templates are written for."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenway.tokens.guard import Guard

_ESCAPED_IN_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]+")
_DICT_ATTRIBUTES = frozenset(dir(dict))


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


class ChatEnvironment(ImmutableSandboxedEnvironment):
    def __init__(self, guard: Guard) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._guard = guard
        self.globals["raise_exception"] = _raise_exception
        self.filters["tojson"] = _to_json
        self.filters["upper"] = lambda text: self._edit(str(text), str.upper)
        self.filters["lower"] = lambda text: self._edit(str(text), str.lower)
        self.filters["replace"] = lambda text, old, new, count=-1: self._edit(
            str(text), str.replace, str(old), str(new), count
        )

    def _edit(self, text: str, method: Callable[..., str], *arguments: Any) -> str:
        """Deleting from typed text or changing its case must not make a control string."""
        edited = method(text, *arguments)
        inserts = len(arguments) > 1 and arguments[1].strip()
        is_markup = len(self._guard.inside(text)) != len(text)
        return edited if inserts or is_markup else self._guard.inside(edited)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str) and function.__name__ in ("replace", "upper", "lower"):
            return self._edit(owner, getattr(str, function.__name__), *args)
        return super().call(context, function, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, at the price of an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)
