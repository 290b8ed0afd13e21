"""The call formats of Mistral: a JSON list up to Nemo, and one marker per call since.

[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Paris"}}]
[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}
"""

from tokenway.core.grammar import Grammar, JsonValue, Literal, Many, Maybe, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.json_calls import JsonToolParser, call_object_grammar
from tokenway.parsers.scanner import Reading

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class MistralParser(JsonToolParser):
    openers = (_CALLS,)

    def block(self, opener: str) -> Reading[None]:
        if (yield from self.peek()) == "[":
            marker = yield from self.expect("[")
            while marker != "]":
                yield from self.expect("{")
                yield from self.call_object()
                marker = yield from self.expect(",", "]")
            return
        name, marker = yield from self.read_name(_ID, _ARGUMENTS)
        if marker == _ID:
            yield from self.read_name(_ARGUMENTS)
        self.start_call(name)
        yield from self.json_arguments()
        self.end_call()

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        item = call_object_grammar(constraint)
        named = one_of(
            *(
                series(Literal(tool.name), _ARGUMENTS, JsonValue(tool.parameters))
                for tool in constraint.tools
            )
        )
        more_items = Many(series(", ", item)) if constraint.parallel else ""
        more_named = Many(series(_CALLS, named)) if constraint.parallel else ""
        return one_of(series(Maybe(" "), "[", item, more_items, "]"), series(named, more_named))
