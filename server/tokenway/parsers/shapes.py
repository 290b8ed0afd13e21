"""The shapes of calls: what all have, and those whose arguments are JSON or a program's.

name-then-json   [CALL]get_weather[ARGS]{"city": "Paris"}
json-object      <call>{"name": "get_weather", "arguments": {"city": "Paris"}}</call>
json-array       <calls>[{"get_weather": {"city": "Paris"}}]</calls>
literal          [get_weather(city='Paris')]
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial

from tokenway.core.conversation import Json
from tokenway.core.grammar import Grammar, Literal, Many, maybe, one_of, series
from tokenway.parsers.arguments import UNNAMED
from tokenway.parsers.constraint import Constraint, Signature
from tokenway.parsers.declarations import PLACEHOLDER, CallFormat, Markup, fill, leading_space, tags
from tokenway.parsers.drifted_tags import read_closer, skip_closers
from tokenway.parsers.json_calls import USUAL_KEYS, CallKeys, JsonToolParser
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.value_grammars import JsonValues, LiteralValues, Schemas, any_key
from tokenway.parsers.values import LiteralReader, read_quoted

_TAG = re.compile(r"[<\[].*[^\w\s]")
_ID = re.compile(r"\{id\}|[\w.:-]*\{name\}[.:_-]\{index\}")
_PLAIN_ID = re.compile(r"[\w.:-]+")
_SHORTEST_OPENER = 3
_BRACKETS = (")", "]", "}")

# As long as the placeholders, so that positions stay.
_STAND_INS = {"{arguments}": "-1000000000", "{index}": "1000000"}
_ARGUMENTS = int(_STAND_INS["{arguments}"])

_BARE_KEY = re.compile(r"""[^\s,(){}\["'][^\n,(){}"']*""")


class Shape(ABC):
    """A block of calls, each with markup before and after its arguments.

    It holds no state of an output, so all requests share one.
    """

    def __init__(self, form: CallFormat, before: str, after: str, starts: Collection[str]) -> None:
        """`before` and `after` surround what `read_body` reads, which has one of the `starts`."""
        self.form = form
        self.tail = Markup(after)
        self.head = Markup(before, (*starts, *self.tail.first_tags))
        opening, closing = form.block.split("{calls}")
        if form.shape in ("json-array", "literal"):  # A list's brackets are tags of their own.
            opening, closing = re.sub(r"\[\s*$", "\n[", opening), re.sub(r"^\s*\]", "]\n", closing)
        self._opening, self._closing = tags(opening), tags(closing)
        self._id = found[0] if (found := _ID.search(before)) else ""
        self._separators = tags(form.separator)
        self._starts = self.head.first_tags[:1] if self.head.steps else list(starts)
        first = [*self._opening, *self._starts, ""][0]
        self.opener = first if len(first) >= _SHORTEST_OPENER else None
        self.is_marked = bool(self.opener and _TAG.search(first))
        """False if an answer could well start alike. Such a call must name one of the tools."""
        self.closers = tuple(tag for tag in (*self.tail.first_tags, *self._closing) if tag[1:])
        self.starts = tuple(tag for tag in (*self._opening, *self.head.first_tags) if tag[1:])
        ends = (form.argument.partition("{value}")[2], form.string.partition("{value}")[2])
        self.value_closers = tuple(end.partition("{key}")[0] for end in ends if end)

    @abstractmethod
    def read_body(self, parser: JsonToolParser, name: str, *, is_sure: bool) -> Reading[None]:
        """Reads from the head to the tail, and starts the call."""

    @abstractmethod
    def arguments_grammar(self, tool: Signature) -> Grammar: ...

    def named_openers(self, names: Iterable[str]) -> list[str]:
        """For a format that has no opener: how a call to each tool starts."""
        pattern = self.form.block.replace("{calls}", self.form.call)
        before, slot, after, *_ = PLACEHOLDER.split(pattern)
        if self.opener or slot != "{name}" or not after.strip():
            return []
        return [before.lstrip() + name + after.rstrip() for name in names]

    def read_block(self, parser: JsonToolParser) -> Reading[None]:
        parser.closers, parser.starts = self.closers, self.starts
        is_sure = self.is_marked or parser.recipient is not None
        for tag in self._opening:
            yield from parser.expect(tag)
        while True:
            name = yield from self.read_head(parser)
            if name and name not in parser.tools and (not is_sure or self.form.use == "report"):
                raise Malformed
            yield from self.read_body(parser, name, is_sure=is_sure)
            if self.form.use == "report":
                parser.out.flag("tool_call")
            yield from self._read_tail(parser)
            parser.end_call()
            # Once a list has held a call, the rest of it is no answer.
            is_sure = is_sure or bool(self._closing)
            if not (yield from self._is_another_call(parser)):
                return

    def read_head(self, parser: JsonToolParser) -> Reading[str]:
        """Returns the name, if the head or the message's header has it."""
        found = yield from self.head.read(parser, parser.tools)
        if found.keys() != self.head.placeholders and parser.out.rejects:
            raise Malformed
        parser.out.written_id = self._written_id(found)
        return found.get("{name}", parser.recipient or "")

    def _read_tail(self, parser: JsonToolParser) -> Reading[None]:
        """Takes any of its tags, whether they are missing, misspelt or among surplus brackets."""
        parser.unclaimed.clear()
        if not self.tail.steps:
            return
        if (yield from parser.optional(self.tail.read(parser, parser.tools))) is not None:
            return
        own, is_closed = self.tail.first_tags, False
        following = (*self._closing[:1], *self._separators, *self._starts, *self.starts)
        while True:
            parser.unclaimed.clear()
            if parser.cut_off:  # What is left may be the start of a tag.
                yield from parser.skip_to(*own, *following)
                continue
            parser.out.flag("tool_call")
            if (yield from parser.look(*following)) or (yield from parser.is_at_end()):
                return
            if tag := (yield from parser.skip(*own, *_BRACKETS)):
                is_closed = tag == own[-1]
            elif (yield from parser.optional(read_closer(parser))):
                is_closed = True
            elif is_closed:
                return
            else:
                yield from parser.until(*own, *parser.call_ends, into=parser.stray, consume=False)

    def _written_id(self, found: Mapping[str, str]) -> str | None:
        parts = [found.get(part, part).strip() for part in PLACEHOLDER.split(self._id)]
        return text if _PLAIN_ID.fullmatch(text := "".join(parts)) else None

    def _is_another_call(self, parser: JsonToolParser) -> Reading[bool]:
        is_separated = False
        while self._separators and (yield from parser.skip(*self._separators)):
            is_separated = True
            parser.unclaimed.clear()
        if not self._closing and not self._opening and self.opener:
            return False  # The next call is a block of its own.
        ends = self._closing[:1]
        marker = yield from parser.skip(*self._starts, *ends)
        if marker in ends:
            yield from self._read_closing(parser, self._closing[1:])
            return False
        parser.rewind()
        # A call may start with its name, after a separator that is only white space.
        if marker or (not self._starts and (is_separated or (ends and not self._separators))):
            yield from parser.peek()
            if ends and self._separators and not is_separated and parser.out.rejects:
                parser.out.flag("tool_call")
            return True
        yield from self._read_closing(parser, self._closing)
        return False

    def _read_closing(self, parser: JsonToolParser, closing: list[str]) -> Reading[None]:
        for tag in closing:
            parser.unclaimed.clear()
            if (yield from parser.skip(tag)):
                continue
            if parser.cut_off:
                yield from parser.expect(tag)
            parser.out.flag("tool_call")
            yield from skip_closers(parser, *_BRACKETS)
            return

    def name_grammar(self, tool: Signature) -> Grammar:
        return Schemas(tool).name(tool.name, '">')

    def block_grammar(self, constraint: Constraint) -> Grammar:
        """What follows the opener, or all of the block if there is none."""
        form, opener = self.form, self.opener or ""
        opening, closing = form.block.split("{calls}")
        start, rest = self._call_grammar(constraint)
        # As one text, since llguidance cannot go back from a closing tag that starts alike.
        more = Many(series(form.separator + start, rest))
        return series(
            (opening + start).lstrip().removeprefix(opener),
            rest,
            more if constraint.parallel and form.parallel else "",
            closing.rstrip(),
            maybe("\n"),
        )

    def _call_grammar(self, constraint: Constraint) -> tuple[str, Grammar]:
        """The text with which every call starts, and the rest."""
        start = PLACEHOLDER.split(self.form.call)[0]
        before, after = self.form.call.removeprefix(start).split("{arguments}")
        calls = []
        for tool in constraint.tools:
            tool = tool.with_sorted_keys() if self.form.sorts_keys else tool
            name = self.name_grammar(tool)
            # A call without arguments may have one line break where others have two.
            space = leading_space(after)
            calls.append(
                series(
                    fill(before, name=name),
                    self.arguments_grammar(tool),
                    maybe(space) if self.form.argument else space,
                    fill(after.lstrip(), name=name),
                )
            )
        return start, one_of(*calls)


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
        return JsonValues(tool).whole_arguments()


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
        return JsonValues(tool).whole_arguments()


class LiteralCalls(Shape):
    """The shape in which a call is written as in a program.

    [book(guests=4, dishes=['soup'])]
    call:book{guests:4,dishes:[<|"|>soup<|"|>]}
    """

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
