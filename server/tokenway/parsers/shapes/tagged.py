"""The shape that writes each argument between tags, with strings raw and unescaped.

<call name="book"><arg name="guests">4</arg><arg name="dishes">["soup"]</arg></call>
"""

from collections import defaultdict
from functools import partial

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar, JsonValue, one_of, series
from tokenway.parsers.constraint import Signature
from tokenway.parsers.declarations import CallFormat, TypeName
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.markup import Markup, fill, leading_space, tags, trailing_space
from tokenway.parsers.scanner import Reading
from tokenway.parsers.shapes.base import Shape
from tokenway.parsers.value_grammars import FREE_KEY, LiteralValues, Schemas, scalar
from tokenway.parsers.values import Place, read_value, write_key
from tokenway.schemas.parts import Fault

_NOT_TEXT = ("object",)
"""As the types of a value, these let it be any JSON."""


class Tagged(Shape):
    def __init__(self, form: CallFormat) -> None:
        self.opening, self.closing = form.argument.split("{value}")
        self.key_markup, self.end_markup = Markup(self.opening), Markup(self.closing)
        self.start = self.key_markup.first_tags[0]
        before, after = form.call.split("{arguments}")
        super().__init__(form, before, after, (self.start,))
        self._between = tags(form.argument_separator)
        self.end = self.closing.partition("{key}")[0].rstrip()
        self.ends_by_key = "{key}" in self.closing and len(self.end.strip()) <= len("</")
        """Whether it takes the key to tell a closing tag from text."""

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        parser.start_call(name)
        place, is_first = Place.of(parser, name), True
        markers = (self.start, *self._between, *self.tail.first_tags)
        while (marker := (yield from parser.skip_to(*markers))) not in self.tail.first_tags:
            if marker == self.start:
                key, label = yield from self.read_key(parser)
                write_key(parser, key, is_first=is_first)
                yield from self.read_value(parser, key, label, place.member(key))
                is_first = False
        parser.rewind(-1)
        parser.arguments("{}" if is_first else "}")
        parser.end_call()

    def read_key(self, parser: JsonToolParser) -> Reading[tuple[str, str | None]]:
        """The key, and what stands for its type, from after the first tag."""
        found = yield from self.key_markup.read(parser, after=self.start)
        if space := trailing_space(self.opening):
            yield from parser.accept(space)
        key = found["{key}"].strip()
        for character, written in reversed(self.form.escapes.items()):
            key = key.replace(written, character)
        return key, found.get("{type}")

    def read_value(
        self, parser: JsonToolParser, key: str, label: str | None, place: Place
    ) -> Reading[None]:
        form, types = self.form, tuple(place.types)
        if form.values == "json":
            types = _NOT_TEXT
        elif label is not None:
            types = ("string",) if label == form.types["string"] else _NOT_TEXT
        opening, _, closing = form.string.partition("{value}")
        if opening and (yield from parser.accept(opening)):
            yield from read_value(parser, (closing + self.end,), types or ("string",))
            yield from parser.expect(closing)
        else:
            yield from read_value(parser, self._value_ends(parser, key), types)
        yield from self.end_markup.read(parser)
        parser.unclaimed.clear()

    def _value_ends(self, parser: JsonToolParser, key: str) -> list[str]:
        """A tag of ordinary text may be part of a value, so it must stand as the format puts it."""
        end = self.closing.replace("{key}", key).rstrip() if self.ends_by_key else self.end
        space, tag = leading_space(end), end.lstrip()
        if "{key}" in self.closing or parser.is_control(tag):
            return [space + tag, tag]
        parents = self.end_markup.first_tags[:1] if self.form.shape == "nested-tags" else []
        following = (self.start, *self._between, *self.tail.first_tags, *parents)
        gaps = ("", " ", self.form.argument_separator)
        followed = [tag + gap + marker for gap in gaps for marker in following]
        return [f"{tag}\n", *followed, *[space + tag] * bool(space)]

    def arguments_grammar(self, tool: Signature) -> Grammar:
        values = LiteralValues(tool)
        return values.arguments(partial(self._argument, values), self.form.argument_separator)

    def key_grammar(self, schemas: Schemas, key: str | None, path: str) -> Grammar:
        if key is None:
            return FREE_KEY
        for character, written in self.form.escapes.items():
            key = key.replace(character, written)
        return schemas.name(key, '">' + self.opening.partition("{key}")[2].lstrip()[0], path)

    def closing_grammar(
        self, schemas: Schemas, key: str | None, path: str
    ) -> tuple[Grammar, str, Grammar]:
        """The key, the text that ends a value, and the rest of the closing tag."""
        if key is None and self.ends_by_key:
            cause = "this model's call format repeats a key, which no grammar can hold to"
            schemas.tool.give_up(Fault("additionalProperties", path, cause))
            key = "value"
        name = self.key_grammar(schemas, key, path)
        if self.ends_by_key:
            return name, self.closing.replace("{key}", key or ""), ""
        return name, self.end, fill(self.closing.removeprefix(self.end), key=name)

    def _argument(self, values: LiteralValues, key: str | None, schema: Json, path: str) -> Grammar:
        name, end, rest = self.closing_grammar(values, key, path)
        by_label: dict[str, list[Grammar]] = defaultdict(list)
        for kind in values.kinds(schema):
            type_name: TypeName = "number" if kind["type"] == "integer" else kind["type"]
            label = self.form.types.get(type_name, self.form.types.get("other", type_name))
            by_label[label if self.form.types else ""].append(self._value(values, kind, path, end))
        choices = (
            series(fill(self.opening, key=name, type=label), one_of(*written))
            for label, written in by_label.items()
        )
        return series(one_of(*choices), rest)

    def _value(self, values: LiteralValues, kind: Json, path: str, end: str) -> Grammar:
        """With its end."""
        form = self.form
        if kind["type"] == "string" and form.values != "json":
            if not form.string:
                return values.raw_string(kind, path, end)
            opening, closing = form.string.split("{value}")
            wrapped = series(opening, values.raw_string(kind, path, closing + end))
            return one_of(values.raw_string(kind, path, end, opening), wrapped)
        if kind["type"] not in ("string", "object", "array"):
            return series(scalar(kind), end)
        if form.values == "python":
            return series(values.of_kind(kind, path), end)
        return series(JsonValue({"anyOf": [kind], "$defs": values.definitions}), end)
