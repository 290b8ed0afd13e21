"""The shape in which a call is written as in a program.

[book(guests=4, dishes=['soup'])]
call:book{guests:4,dishes:[<|"|>soup<|"|>]}
"""

from functools import partial

from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar
from tokenway.parsers.constraint import Signature
from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.literals import LiteralReader, is_json
from tokenway.parsers.markup import fill, tags
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.shapes.base import Shape
from tokenway.parsers.value_grammars import FREE_KEY, LiteralValues, Schemas
from tokenway.parsers.values import Place, write_key, write_typed


class LiteralCalls(Shape):
    def __init__(self, form: CallFormat) -> None:
        before, after = form.call.split("{arguments}")
        super().__init__(form, before, after, ())
        self._assignment = form.argument.removeprefix("{key}").removesuffix("{value}").strip()
        self._end = self.tail.first_tags[0]
        if "{" in self._assignment or tags(form.argument_separator) != [","]:
            raise ValueError("a literal's `argument` is like {key}={value}, with commas between")
        if self._end[0] not in ")]}":
            raise ValueError("a literal's {arguments} must be followed by a closing bracket")

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        parser.start_call(name)
        reader, place = LiteralReader(parser, self.form.string), Place.of(parser, name)
        is_first = True
        while not (yield from parser.skip(self._end)):
            key, marker = yield from parser.read_name(self._assignment, self._end)
            if marker == self._end:  # An argument without a name.
                raise Malformed
            write_key(parser, self._unquoted(parser, reader, key), is_first=is_first)
            yield from self._value(parser, reader, place.member(key.strip()).types)
            is_first = False
            if (yield from parser.expect(",", self._end)) == self._end:
                break
            parser.unclaimed.clear()
        parser.rewind(-1)
        parser.arguments("{}" if is_first else "}")
        parser.end_call()

    def _unquoted(self, parser: JsonToolParser, reader: LiteralReader, key: str) -> str:
        key = parser.out.vocabulary.from_symbols(key).strip()
        for quote in reader.quotes:
            key = key.removeprefix(quote).removesuffix(quote)
        return key

    def _value(
        self, parser: JsonToolParser, reader: LiteralReader, types: set[str]
    ) -> Reading[None]:
        """Some templates quote every value, so the schema overrules quotes."""
        quote = None if not types or "string" in types else (yield from parser.skip(*reader.quotes))
        if quote is None:
            yield from reader.value(parser.arguments)
            return
        pieces: list[str] = []
        try:
            yield from reader.string(quote, pieces.append)
        except Ended:
            parser.arguments("".join(pieces))
            raise
        if is_json(text := "".join(pieces)):
            write_typed(parser, from_json(text), types)
        else:
            parser.arguments(text)

    def name_grammar(self, tool: Signature) -> Grammar:
        return Schemas(tool).name(tool.name, "({")

    def arguments_grammar(self, tool: Signature) -> Grammar:
        values = LiteralValues(tool, self.form.string)
        return values.arguments(partial(self._argument, values), self.form.argument_separator)

    def _argument(self, values: LiteralValues, key: str | None, schema: Json, path: str) -> Grammar:
        banned = f"'\"{self._assignment}{self._end[0]}"
        name = FREE_KEY if key is None else values.name(key, banned, path)
        return fill(self.form.argument, key=name, value=values.value(schema, path))
