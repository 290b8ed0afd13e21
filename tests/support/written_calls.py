"""Any arguments, as a model of each declared format would write them."""

import json
import re

from tests.support import formats
from tests.support.typed_values import KEYS
from tokenway.parsers.declarations import PLACEHOLDER
from tokenway.parsers.declared_calls import call_formats

_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _pairs(form, value):
    return value.items() if isinstance(value, dict) else [(form.item, each) for each in value]


def _sorted(value):
    """A grammar takes undeclared keys last, also from a model that sorts them."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=lambda k: (k in KEYS, k))}
    return list(map(_sorted, value)) if isinstance(value, list) else value


def _literal(form, value):
    if isinstance(value, list):
        return f"[{', '.join(_literal(form, each) for each in value)}]"
    if isinstance(value, dict):
        key = str if form.string else _json
        return f"{{{','.join(f'{key(k)}:{_literal(form, v)}' for k, v in _pairs(form, value))}}}"
    if form.string and isinstance(value, str):
        return form.string.replace("{value}", value)
    return _json(value)


def _value(form, value):
    if form.shape == "literal":
        return _literal(form, value)
    if form.shape == "nested-tags" and isinstance(value, list | dict):
        return _arguments(form, value)
    if isinstance(value, str) and form.values != "json":
        return (form.string or "{value}").replace("{value}", value)
    return _json(value)


def _arguments(form, values):
    def one(key, value):
        kind = _TYPES.get(type(value), "number")
        label = form.types.get(kind, form.types.get("other", kind))
        slots = {"{key}": key, "{type}": label, "{value}": _value(form, value)}
        return PLACEHOLDER.sub(lambda found: slots[found[0]], form.argument)

    return form.argument_separator.join(one(*pair) for pair in _pairs(form, values))


def booking(name, values):
    """The format's sample output, with these as the arguments of its call to `book`."""
    output = formats.SAMPLES[name].output
    forms = call_formats(formats.model_of(name).calls.value)
    values = _sorted(values) if forms[0].sorts_keys else values
    if not forms[0].argument:
        found = re.search(r"(\{[^{}]*Bern[^{}]*\})", output)
        text = _json(values)
    else:
        before, after = (
            ".*?".join(map(re.escape, PLACEHOLDER.split(part.replace("{name}", "book"))[::2]))
            for part in forms[0].call.split("{arguments}")
        )
        found = re.search(f"{before}((?s:.*?Bern.*?)){after}", output)
        text = _arguments(forms[0], values)
    rest = output[found.end(1) :]
    # Llama is held to one call a turn.
    return output[: found.start(1)] + text + rest.partition(";")[0]
