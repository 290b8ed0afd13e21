"""The shape in which a call is written as in a program.

[book(guests=4, dishes=['soup'])]
call:book{guests:4,dishes:[<|"|>soup<|"|>]}
"""

import re
from functools import partial

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar
from tokenway.parsers.constraint import Signature
from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.drift.nesting import UNNAMED
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.literals import LiteralReader
from tokenway.parsers.markup import fill, tags
from tokenway.parsers.scanner import Ended, Reading
from tokenway.parsers.shapes.base import Shape
from tokenway.parsers.value_grammars import LiteralValues, Schemas, any_key
from tokenway.parsers.values import read_quoted

_BARE_KEY = re.compile(r"""[^\s,(){}\["'][^\n,(){}"']*""")


class LiteralCalls(Shape):
    def __init__(self, form: CallFormat) -> None:
        before, after = form.call.split("{arguments}")
        super().__init__(form, before, after, ())
        self._assignment = form.argument.removeprefix("{key}").removesuffix("{value}").strip()
        self.bracket, self._end = before.rstrip()[-1], self.tail.first_tags[0]
        if "{" in self._assignment or tags(form.argument_separator) != [","]:
            raise ValueError("a literal's `argument` is like {key}={value}, with commas between")
        if self._end[0] not in ")]}":
            raise ValueError("a literal's {arguments} must be followed by a closing bracket")

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        parser.start_call(name)
        yield from parser.or_as_written(self._read_arguments(parser))

    def _read_arguments(self, parser: JsonToolParser) -> Reading[None]:
        reader = LiteralReader(parser, self.form.string, parser.call_ends)

        def read_argument(_: str) -> Reading[None]:
            key = yield from self._read_key(parser, reader)
            parser.call.start(key, is_object=(yield from parser.peek()) == "{")
            parser.unclaimed.clear()
            # Some templates quote every value, so the schema overrules quotes.
            types = parser.call.place.member(key).types
            if (
                not (types and parser.out.repairs)
                or "string" in types
                or not (quote := (yield from parser.skip(*reader.quotes)))
            ):
                yield from reader.value(parser.arguments)
            elif not (yield from read_quoted(parser, reader, quote)):
                parser.out.flag("tool_arguments")

        yield from reader.items(self._end, read_argument, is_outermost=True)
        parser.call.close()

    def _read_key(self, parser: JsonToolParser, reader: LiteralReader) -> Reading[str]:
        start, is_quoted = len(parser.unclaimed), (yield from parser.look(*reader.quotes))
        for assignment in dict.fromkeys((self._assignment, "=", ":")):
            key, _ = (yield from parser.optional(reader.key(assignment))) or ("", "")
            if key and (is_quoted or key in parser.call.declared or _BARE_KEY.fullmatch(key)):
                if assignment != self._assignment:
                    parser.slip("tool_call")
                elif is_quoted and not self.form.string:
                    parser.tolerate("tool_call")
                return key
            parser.rewind(start)
        if parser.cut_off:
            raise Ended
        parser.slip("tool_arguments")
        yield from parser.skip("**")
        return UNNAMED

    def name_grammar(self, tool: Signature) -> Grammar:
        return Schemas(tool).name(tool.name, "({")

    def arguments_grammar(self, tool: Signature) -> Grammar:
        values = LiteralValues(tool, self.form.string)
        return values.arguments(partial(self._argument, values), self.form.argument_separator)

    def _argument(self, values: LiteralValues, key: str | None, schema: Json, path: str) -> Grammar:
        banned = f"'\"{self._assignment}{self._end[0]}"
        name = any_key(banned + ",(){}[<") if key is None else values.name(key, banned, path)
        return fill(self.form.argument, key=name, value=values.value(schema, path))
