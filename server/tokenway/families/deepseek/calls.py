"""The call format of DeepSeek R1 and V3, and the shorter one of V3.1.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather
```json
{"city": "Paris"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>

<｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{"city": "Paris"}<｜tool▁call▁end｜>
"""

from tokenway.core.grammar import Grammar, JsonValue, Literal, Many, Maybe, one_of, series
from tokenway.parsers.constraint import Constraint, Signature
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.scanner import Reading

_CALL, _END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR, _END_CALLS = "<｜tool▁sep｜>", "<｜tool▁calls▁end｜>"


class DeepSeekV31Parser(JsonToolParser):
    openers = ("<｜tool▁calls▁begin｜>",)
    closers: tuple[str, ...] = (_END_CALL,)

    def block(self, opener: str) -> Reading[None]:
        marker = yield from self.expect(_CALL)
        while marker == _CALL:
            yield from self._call()
            self.end_call()
            yield from self.skip_to(_END_CALL)
            marker = yield from self.expect(_CALL, _END_CALLS)

    def _call(self) -> Reading[None]:
        name, _ = yield from self.read_name(_SEPARATOR)
        self.start_call(name)
        yield from self.json_arguments()

    @classmethod
    def _call_grammar(cls, tool: Signature) -> Grammar:
        return series(Literal(tool.name), _SEPARATOR, JsonValue(tool.parameters))

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        call = series(_CALL, one_of(*map(cls._call_grammar, constraint.tools)), _END_CALL)
        more = Many(series(Maybe("\n"), call)) if constraint.parallel else ""
        return series(call, more, _END_CALLS)


class DeepSeekV3Parser(DeepSeekV31Parser):
    closers = (_END_CALL, "```")

    def _call(self) -> Reading[None]:
        yield from self.expect(f"function{_SEPARATOR}")
        name, _ = yield from self.read_name("\n")
        yield from self.expect("```json", "```")
        self.start_call(name)
        yield from self.json_arguments()
        yield from self.expect("```")

    @classmethod
    def _call_grammar(cls, tool: Signature) -> Grammar:
        opening = series(f"function{_SEPARATOR}", Literal(tool.name), "\n```json\n")
        return series(opening, JsonValue(tool.parameters), "\n```")
