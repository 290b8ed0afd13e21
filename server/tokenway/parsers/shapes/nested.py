"""The shape in which lists and objects are tags too, and the schema gives types at every depth.

<call name="book"><guests>4</guests><dishes><item>soup</item></dishes></call>
"""

from itertools import count
from json.encoder import encode_basestring

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar, one_of, series
from tokenway.parsers.constraint import Signature
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.literals import DEEPEST
from tokenway.parsers.markup import fill, is_free_of_markup
from tokenway.parsers.places import Place
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.shapes.tagged import Tagged
from tokenway.parsers.value_grammars import Values, scalar

_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


class NestedTags(Tagged):
    empty_types = frozenset(_EMPTY)

    def read_value(
        self,
        parser: JsonToolParser,
        key: str,
        label: str | None,
        place: Place,
        parents: tuple[str, ...] = (),
    ) -> Reading[None]:
        types, end = place.types, self.end_markup.first_tags[0]
        parser.unclaimed.clear()
        marker = None if types == {"string"} else (yield from parser.look(self.start, end))
        empty = None if "string" in types else next((t for t in _EMPTY if t in types), None)
        if marker == self.start:
            yield from self._read_children(parser, place, (*parents, key))
        elif marker and empty:
            parser.arguments(_EMPTY[empty])
        else:
            yield from self.read_bare_value(parser, key, label, place)
        yield from self._read_closing_tag(parser, key, parents)

    def _read_closing_tag(
        self, parser: JsonToolParser, key: str, parents: tuple[str, ...]
    ) -> Reading[None]:
        """If it is missing, that of a parent or of the call must be left for them."""
        parser.unclaimed.clear()
        is_the_calls = yield from parser.look(*parser.closers)
        found = yield from parser.optional(self.end_markup.read(parser))
        closed = None if found is None else self.unescaped(parser, found.get("{key}", key))
        if closed != key:
            parser.slip("tool_call")
            if is_the_calls or closed in parents:
                parser.rewind()
            elif closed and not is_free_of_markup(closed):
                # The tag lacks its last mark, so the next one was read as part of it.
                parser.rewind()
                yield from parser.skip(self.end + key)
        parser.unclaimed.clear()

    def _read_children(
        self, parser: JsonToolParser, place: Place, parents: tuple[str, ...]
    ) -> Reading[None]:
        if len(parents) > DEEPEST:
            raise Malformed
        key = first = yield from self.read_next_key(parser)
        containers = place.types & {"array", "object"}
        is_list = containers == {"array"} if len(containers) == 1 else key == self.form.item
        ends = (self.end_markup.first_tags[0], *parser.call_ends)
        own = {first, self.form.item} if is_list else place.declared
        parser.arguments("[" if is_list else "{")
        places = count()
        while True:
            if is_list or not (yield from self.skip_absent(parser, key, None, place)):
                lead = ", " * bool(index := next(places))
                parser.arguments(lead if is_list else f"{lead}{encode_basestring(key)}: ")
                child = place.element(index) if is_list else place.member(key)
                yield from self.read_value(parser, key, None, child, parents)
            if (yield from parser.skip_to(self.start, *ends)) != self.start:
                parser.rewind(-1)
                break
            parser.rewind(-1)
            parser.unclaimed.clear()
            key = yield from self.read_next_key(parser)
            if own and key not in own and parser.call.awaits(key) and parser.out.may_drift:
                parser.rewind()
                break
        parser.arguments("]" if is_list else "}")

    def arguments_grammar(self, tool: Signature) -> Grammar:
        values = _NestedValues(tool, self)
        return values.arguments(values.member, self.form.argument_separator)


class _NestedValues(Values):
    def __init__(self, tool: Signature, shape: NestedTags) -> None:
        super().__init__(tool)
        self._shape = shape

    def member(self, key: str | None, schema: Json, path: str) -> Grammar:
        shape = self._shape
        name, end, rest = shape.closing_grammar(self, key, path)
        kinds, choices = self.kinds(schema), []
        for kind in kinds:
            if kind["type"] == "string":
                # Where the value could also be a list or an object, a tag would make it one.
                is_only_text = all(other["type"] == "string" for other in kinds)
                choices.append(
                    self.raw_string(kind, path, end, *[shape.start] * (not is_only_text))
                )
            elif kind["type"] in ("object", "array"):
                choices.append(series(self.shared_container(kind, path), end))
            else:
                choices.append(series(scalar(kind), end))
        return series(fill(shape.opening, key=name), one_of(*choices), rest)

    def container(self, kind: Json, path: str) -> Grammar:
        form = self._shape.form
        if kind["type"] == "object":
            return self.members(kind, path, self.member, form.argument_separator)
        return self.elements(
            kind, path, lambda item, at: self.member(form.item, item, at), form.argument_separator
        )
