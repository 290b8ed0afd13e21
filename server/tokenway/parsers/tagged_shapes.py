"""The shapes that write each argument between tags, with strings raw and unescaped.

<call name="book"><arg name="guests">4</arg><arg name="dishes">["soup"]</arg></call>
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from itertools import count
from json.encoder import encode_basestring

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar, one_of, series
from tokenway.parsers.arguments import Place
from tokenway.parsers.constraint import Signature
from tokenway.parsers.declarations import (
    CallFormat,
    Markup,
    TypeName,
    fill,
    is_free_of_markup,
    tags,
    trailing_space,
)
from tokenway.parsers.drifted_tags import (
    GarbledKey,
    ValueMarkup,
    ValueText,
    read_argument_tag,
    read_closer,
    read_tag,
)
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.output import Write
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.shapes import Shape
from tokenway.parsers.value_grammars import (
    JsonValues,
    LiteralValues,
    Schemas,
    Values,
    any_key,
    scalar,
)
from tokenway.parsers.values import DEEPEST, LiteralReader, read_bare

_NOT_TEXT = ("object",)
"""As the types of a value, these let it be any JSON."""
_NULLS = ("null", "None")

_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


class Tagged(Shape):
    empty_types: frozenset[str] = frozenset()
    """Those of which the format writes a value as nothing."""

    def __init__(self, form: CallFormat) -> None:
        self.opening, self.closing = form.argument.split("{value}")
        self.key_markup, self.end_markup = Markup(self.opening), Markup(self.closing)
        self.start = self.key_markup.first_tags[0]
        before, after = form.call.split("{arguments}")
        super().__init__(form, before, after, (self.start,))
        self._between = tags(form.argument_separator)
        self._garbled = GarbledKey(form)
        self.end = self.closing.partition("{key}")[0].rstrip()
        self.ends_by_key = "{key}" in self.closing and len(self.end.strip()) <= len("</")
        """Whether it takes the key to tell a closing tag from text."""

    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        own = (self.start, *self._between, *self.tail.first_tags)
        first = yield from parser.look("{", *own, *parser.call_ends)
        if not (first or (yield from parser.ahead(read_tag(parser))) or parser.ended):
            raise Malformed
        parser.start_call(name)
        if first == "{":
            parser.slip("tool_call")
            yield from parser.json_arguments()
            return
        while (yield from self._read_argument(parser, (*own, *parser.call_ends))):
            pass
        parser.call.close()

    def _read_argument(self, parser: JsonToolParser, markers: tuple[str, ...]) -> Reading[bool]:
        """Returns False at the end of the arguments."""
        parser.unclaimed.clear()
        if not (yield from parser.look(*markers)) and not parser.cut_off:
            if found := (yield from parser.optional(read_argument_tag(parser))):
                yield from self._read_foreign_argument(parser, *found)
                return True
            if (yield from parser.ahead(self._garbled.read(parser))):
                yield from self._read_garbled_argument(parser)
                return True
            if (yield from parser.ahead(read_closer(parser))) or (yield from parser.is_at_end()):
                parser.slip("tool_call")
                return False
        marker = yield from parser.skip_to(*markers)
        if marker == self.start:
            start = len(parser.unclaimed) - 1
            try:
                key, label = yield from self.read_key(parser)
            except (Malformed, Ended):
                if parser.cut_off:
                    raise
                parser.rewind(start)
                yield from self._read_garbled_argument(parser)
            else:
                yield from self._read_keyed_value(parser, key, label)
        elif marker not in self._between:
            parser.rewind(-1)
            if marker != self.tail.first_tags[0]:
                parser.slip("tool_call")
            return False
        return True

    def _read_keyed_value(
        self, parser: JsonToolParser, key: str, label: str | None
    ) -> Reading[None]:
        if (yield from self.skip_absent(parser, key, label, parser.call.place)):
            return
        parser.call.start(key)
        parser.unclaimed.clear()
        yield from self.read_value(parser, key, label, parser.call.place.member(key))

    def skip_absent(
        self,
        parser: JsonToolParser,
        key: str,
        label: str | None,
        holder: Place,
        end: Markup | None = None,
    ) -> Reading[bool]:
        """Skips an optional value that is written as null or as nothing, and can be neither."""
        if not parser.out.mends or key in holder.required or key not in holder.declared:
            return False
        place = holder.member(key)
        types, words = place.types, ["", *_NULLS]
        if "null" in types or self.form.values == "json":
            words = [""]
        elif label is not None and label != self.form.types["string"]:
            words = [""]  # The model has said that its null is JSON's.
        words = [word for word in words if not place.allows_text(word)]
        if types & self.empty_types:
            words = [word for word in words if word]
        reading = self._read_absent(parser, key, place, words, end or self.end_markup)
        if not (words and (yield from parser.optional(reading))):
            return False
        parser.out.flag("tool_arguments")
        parser.unclaimed.clear()
        return True

    def _read_absent(
        self, parser: JsonToolParser, key: str, place: Place, words: list[str], end: Markup
    ) -> Reading[bool]:
        start = len(parser.unclaimed)
        word = (yield from parser.skip(*_NULLS)) or ""
        yield from parser.peek()
        if word not in words or place.allows_text("".join(parser.unclaimed[start:]).strip("\n")):
            raise Malformed
        if (closing := (yield from parser.optional(end.read(parser)))) is None:
            following = parser.closers if self.empty_types else (self.start, *parser.closers)
            if not (yield from parser.look(*following)):
                raise Malformed
            parser.slip("tool_call")
        elif self.unescaped(parser, closing.get("{key}", key)) != key:
            raise Malformed
        return True

    def _read_garbled_argument(self, parser: JsonToolParser) -> Reading[None]:
        key = yield from self._garbled.read(parser)
        yield from self._garbled.read_rest(parser)
        parser.slip("tool_call")
        yield from self._read_keyed_value(parser, key, None)

    def _read_foreign_argument(self, parser: JsonToolParser, key: str, end: str) -> Reading[None]:
        parser.slip("tool_call")
        if (yield from self.skip_absent(parser, key, None, parser.call.place, Markup(end))):
            return
        parser.call.start(key)
        is_laid_out = bool((yield from parser.accept("\n")))
        markup = self._markup(parser, key, "\n" * is_laid_out + end, is_laid_out=False)
        types = parser.call.place.member(key).types
        if (yield from self._read_text(parser, markup, types)):
            yield from parser.expect(end)

    def read_key(self, parser: JsonToolParser) -> Reading[tuple[str, str | None]]:
        """The key, and what stands for its type, from after the first tag."""
        found = yield from self.key_markup.read(parser, after=self.start)
        key = self.unescaped(parser, written := found["{key}"])
        is_closing_tag = (self.start + key).startswith(self.end.strip())
        is_garbled = is_closing_tag or key.endswith("/") or not is_free_of_markup(written)
        if is_garbled and parser.out.may_drift and key not in parser.call.declared:
            raise Malformed
        return key, found.get("{type}")

    def read_next_key(self, parser: JsonToolParser) -> Reading[str]:
        yield from parser.skip(*self._between)
        if (
            yield from parser.expect(self.start, self.end.strip(), *parser.call_ends)
        ) != self.start:
            raise Malformed
        return (yield from self.read_key(parser))[0]

    def _read_any_next_key(self, parser: JsonToolParser) -> Reading[str]:
        key = yield from parser.optional(self.read_next_key(parser))
        return (yield from self._garbled.read(parser)) if key is None else key

    def unescaped(self, parser: JsonToolParser, key: str) -> str:
        key = parser.out.vocabulary.from_symbols(key).strip()
        for character, written in reversed(self.form.escapes.items()):
            key = key.replace(written, character)
        return key

    def read_value(
        self, parser: JsonToolParser, key: str, label: str | None, place: Place
    ) -> Reading[None]:
        if (yield from parser.as_string(self.read_bare_value(parser, key, label, place))):
            yield from self.end_markup.read(parser)

    def read_bare_value(
        self, parser: JsonToolParser, key: str, label: str | None, place: Place
    ) -> Reading[bool]:
        """Returns whether its closing tag comes next."""
        form, types = self.form, tuple(place.types)
        if form.values == "json":
            types = _NOT_TEXT
        elif label is not None:
            types = ("string",) if label == form.types["string"] else _NOT_TEXT
        space = trailing_space(self.opening)
        is_laid_out = not space or bool((yield from parser.accept(space)))
        if not is_laid_out and not parser.cut_off:
            parser.out.remark("tool_call")
        opening, _, closing = form.string.partition("{value}")
        take = parser.skip if parser.out.may_drift else parser.accept
        if opening and (yield from take(opening)):
            without_end = (self.start, *parser.closers) * parser.out.may_drift
            ends = (closing + tag for tag in (self.end, *without_end))
            end = yield from self._read_until(parser, types or ("string",), *ends)
            yield from parser.expect(closing)
            if not (is_closed := end == closing + self.end):
                parser.slip("tool_call")
            if (value := parser.call.values.last).count(opening) > value.count(closing):
                parser.doubt("value_markup")
            return is_closed
        end = self.closing.replace("{key}", key).rstrip() if self.ends_by_key else self.end
        markup = self._markup(parser, key, end, is_laid_out=is_laid_out)
        is_closed = yield from self._read_text(parser, markup, types)
        if closing and parser.call.values.last.endswith(closing + '"'):
            parser.doubt("value_markup")
        return is_closed

    def _markup(
        self, parser: JsonToolParser, key: str, end: str, *, is_laid_out: bool
    ) -> ValueMarkup:
        is_unmistakable = "{key}" in self.closing or parser.is_control(end)
        next_key = partial(self._read_any_next_key, parser)
        is_nested = self.form.shape == "nested-tags"
        has_siblings = is_nested and parser.is_control(self.start)
        return ValueMarkup(
            key, end, is_unmistakable, is_laid_out, self.start, next_key, has_siblings, is_nested
        )

    def _read_text(
        self, parser: JsonToolParser, markup: ValueMarkup, types: Collection[str]
    ) -> Reading[bool]:
        if not parser.out.may_drift:
            ends = (
                markup.end,
                *[markup.end.lstrip()] * (markup.is_unmistakable or not markup.is_laid_out),
            )
            yield from self._read_until(parser, types, *ends)
            return True
        return (
            yield from read_bare(
                parser,
                lambda write: ValueText(parser, markup, write).read(),
                types,
                is_python_usual=self.form.values == "python",
            )
        )

    def _read_until(
        self, parser: JsonToolParser, types: Collection[str], *ends: str
    ) -> Reading[str]:
        def read(write: Write) -> Reading[str]:
            # A list or an object may hold the closing tag in one of its strings.
            if types and "string" not in types and (yield from parser.look("[", "{")):
                is_python = self.form.values == "python"
                yield from (LiteralReader(parser) if is_python else parser.json).value(write)
            return (yield from parser.until(*ends, into=write, consume=False))

        return read_bare(parser, read, types, is_python_usual=True)

    def arguments_grammar(self, tool: Signature) -> Grammar:
        values = LiteralValues(tool)
        return values.arguments(partial(self._argument, values), self.form.argument_separator)

    def key_grammar(self, schemas: Schemas, key: str | None, path: str) -> Grammar:
        banned = '">' + self.opening.partition("{key}")[2].lstrip()[0]
        if key is None:
            return any_key(banned + "<")
        for character, written in self.form.escapes.items():
            key = key.replace(character, written)
        return schemas.name(key, banned, path)

    def closing_grammar(
        self, schemas: Schemas, key: str | None, path: str
    ) -> tuple[Grammar, str, Grammar]:
        """The key, the text that ends a value, and the rest of the closing tag."""
        name = self.key_grammar(schemas, key, path)
        if self.ends_by_key and key is not None:
            return name, self.closing.replace("{key}", key), ""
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
        return series(JsonValues(values.tool).value(kind, path), end)


class NestedTags(Tagged):
    """The shape in which lists and objects are tags too, and the schema gives types at every depth.

    <call name="book"><guests>4</guests><dishes><item>soup</item></dishes></call>
    """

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
