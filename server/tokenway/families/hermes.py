"""The call format of Hermes, Qwen2.5 and Qwen3.

<tool_call>
{"name": "get_weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

from tokenway.core.grammar import Grammar, Many, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.json_calls import JsonToolParser, call_object_grammar
from tokenway.parsers.scanner import Reading


class HermesParser(JsonToolParser):
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    lead_ins = ("\n",)
    hint = '<tool_call>\n{"name"'

    def block(self, opener: str) -> Reading[None]:
        yield from self.expect("{")
        yield from self.call_object()
        yield from self.skip_to(*self.closers)

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        call = series("\n", call_object_grammar(constraint), "\n</tool_call>")
        return series(call, Many(series("\n<tool_call>", call)) if constraint.parallel else "")
