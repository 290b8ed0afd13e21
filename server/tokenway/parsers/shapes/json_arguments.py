"""The shapes whose arguments are JSON, which is passed on as the model wrote it.

name-then-json   [CALL]get_weather[ARGS]{"city": "Paris"}
json-object      <call>{"name": "get_weather", "arguments": {"city": "Paris"}}</call>
json-array       <calls>[{"get_weather": {"city": "Paris"}}]</calls>
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar, JsonValue, Literal
from tokenway.parsers.call_objects import USUAL_KEYS, CallKeys
from tokenway.parsers.constraint import Signature
from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.shapes.base import Shape

# As long as the placeholders, so that positions stay.
_STAND_INS = {"{arguments}": "-1000000000", "{index}": "1000000"}
_ARGUMENTS = int(_STAND_INS["{arguments}"])


def find_call_object(call: str) -> tuple[int, int, Json] | None:
    """Where a call's pattern has an object with the name and the arguments, and that object."""
    for placeholder, stand_in in _STAND_INS.items():
        call = call.replace(placeholder, stand_in)
    for brace in re.finditer(r"\{", call):
        with suppress(ValueError):
            found, end = json.JSONDecoder().raw_decode(call, brace.start())
            if _ARGUMENTS in found.values() and "{name}" in (*found, *found.values()):
                return brace.start(), end, found
    return None


class NameThenJson(Shape):
    def __init__(self, form: CallFormat) -> None:
        before, after = form.call.split("{arguments}")
        super().__init__(form, before, after, ("{",))

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        starts = ("{", '"', "[", "null", *parser.call_ends) if is_sure else ("{",)
        if not ((yield from parser.look(*starts)) or (is_sure and (yield from parser.is_at_end()))):
            raise Malformed
        parser.start_call(name)
        yield from parser.json_arguments()

    def arguments_grammar(self, tool: Signature) -> Grammar:
        return JsonValue(tool.parameters)


class JsonObject(Shape):
    """Reads the object's keys in any order. An array is a block of such objects."""

    def __init__(self, form: CallFormat) -> None:
        if not (found := find_call_object(form.call)):
            raise ValueError('`call` must hold a JSON object with "{name}" and {arguments}')
        start, end, fields = found
        super().__init__(form, form.call[:start], form.call[end:], ("{",))
        keys = {str(value): key for key, value in fields.items()}
        self._keys = CallKeys(name=None)
        if "{name}" in keys:
            arguments = (keys[str(_ARGUMENTS)], *USUAL_KEYS.arguments)
            others = (key for key in fields if key not in (keys["{name}"], *arguments))
            self._keys = CallKeys(keys["{name}"], arguments, (*others, *USUAL_KEYS.others))

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        yield from parser.expect("{")
        yield from parser.call_members(unmarked=not is_sure, keys=self._keys)

    def named_openers(self, names: Iterable[str]) -> list[str]:
        """An answer may well quote such an object, so a bare one counts only at the start."""
        return []

    def name_grammar(self, tool: Signature) -> Grammar:
        return Literal(json.dumps(tool.name, ensure_ascii=False)[1:-1])

    def arguments_grammar(self, tool: Signature) -> Grammar:
        return JsonValue(tool.parameters)
