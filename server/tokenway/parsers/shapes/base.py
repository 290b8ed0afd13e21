"""What every shape has: a block of calls, each with markup before and after its arguments."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

from tokenway.core.grammar import Grammar, Many, maybe, one_of, series
from tokenway.parsers.constraint import Constraint, Signature
from tokenway.parsers.declarations import PLACEHOLDER, CallFormat
from tokenway.parsers.drift.tags import read_closer, skip_closers
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.markup import Markup, fill, leading_space, tags
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.value_grammars import Schemas

_TAG = re.compile(r"[<\[].*[^\w\s]")
_ID = re.compile(r"\{id\}|[\w.:-]*\{name\}[.:_-]\{index\}")
_PLAIN_ID = re.compile(r"[\w.:-]+")
_SHORTEST_OPENER = 3
_BRACKETS = (")", "]", "}")


class Shape(ABC):
    """Holds no state of an output, so all requests share one."""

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
