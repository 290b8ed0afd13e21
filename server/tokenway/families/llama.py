"""The call formats of Llama 3: a JSON object as the whole answer, or a function tag.

{"name": "get_weather", "parameters": {"city": "Paris"}}
<|python_tag|>{"name": "get_weather", "parameters": {"city": "Paris"}}
<function=get_weather>{"city": "Paris"}</function>
"""

from tokenway.core.grammar import Grammar, Pattern, Without, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.json_calls import JsonToolParser, call_object_grammar
from tokenway.parsers.scanner import Ended, Malformed, Reading

_FUNCTION = "<function="


class LlamaParser(JsonToolParser):
    openers = ("<|python_tag|>", _FUNCTION)
    closers = ("</function>",)

    def parse(self) -> Reading[None]:
        try:
            yield from self._objects(unmarked=True)
        except Malformed:  # Usually an ordinary answer.
            if self.in_call:
                self.out.flag("tool_call")
            self.out.content(self.give_back())
            self.in_call = False
        except Ended:
            if self.in_call and not self.cut_off:
                self.out.flag("tool_call")
            raise
        yield from super().parse()

    def block(self, opener: str) -> Reading[None]:
        if opener == _FUNCTION:
            name, _ = yield from self.read_name(">")
            self.start_call(name)
            yield from self.json_arguments()
            self.end_call()
            yield from self.expect(*self.closers)
        else:
            yield from self._objects(unmarked=False)

    def _objects(self, unmarked: bool) -> Reading[None]:
        yield from self.expect("{")
        while True:
            yield from self.call_object(unmarked=unmarked)
            try:
                while (yield from self.expect(";", "{")) == ";":
                    self.unclaimed.clear()
            except (Malformed, Ended):
                self.out.content(self.give_back())
                return

    @classmethod
    def calls_grammar(cls, constraint: Constraint) -> Grammar:
        # The template refuses a history with several calls in one turn.
        return call_object_grammar(constraint, "parameters")

    @classmethod
    def text_or_calls_grammar(cls, constraint: Constraint) -> Grammar:
        text = series(Pattern(r"[^{< \t\r\n]"), Without(cls.openers))
        return one_of(text, cls.calls_grammar(constraint))
