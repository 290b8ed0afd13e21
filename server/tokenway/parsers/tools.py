"""What every tool-call parser is."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

from tokenway.core.conversation import Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import Grammar, Until, Without, one_of, series
from tokenway.parsers.arguments import Arguments, Doubt, Place
from tokenway.parsers.constraint import GAP, Constraint
from tokenway.parsers.output import Output
from tokenway.parsers.scanner import LONGEST_NAME, Ended, Malformed, Reading, Scanner
from tokenway.tokens.vocabulary import Vocabulary


@lru_cache(maxsize=128)
def _symbols(vocabulary: Vocabulary, markup: str) -> frozenset[str]:
    """Those of the control tokens in it."""
    return frozenset(vocabulary.to_symbols(markup)) - frozenset(markup)


class ToolParser(Scanner):
    """Reads the answer. Markup that turns out not to be a call is given back as content."""

    openers: ClassVar[tuple[str, ...]]
    """What starts a block of calls. The first is the one that a grammar demands."""
    lead_ins: ClassVar[tuple[str, ...]] = ()
    """Whitespace before an opener that is part of the markup."""
    hint: ClassVar[str | None] = None
    """Text by which a prompt asks for this format, for templates that cannot show a past call."""
    reasoning_parser: ClassVar[str | None] = None
    """The reasoning parser without which these calls cannot be read."""
    value_markup: ClassVar[str] = ""
    """What the format puts around a value. No value can hold its control tokens."""
    call_markup: ClassVar[str] = ""
    """What it puts around calls. A value may quote that."""

    def __init__(self, out: Output, tools: Sequence[Tool]) -> None:
        super().__init__(out)
        self.tools = {tool.name: tool for tool in tools}
        self.in_block = self.in_call = False
        self.recipient: str | None = None
        """Set where a message's header says that a call follows. Empty if it names no tool."""
        self.call: Arguments
        """Those of the call that started last."""
        self.calls_started = self.broken_calls = 0
        self.is_trial = False
        """True if it only finds out whether a text is nothing but calls to known tools."""

    @abstractmethod
    def block(self, opener: str) -> Reading[None]:
        """Reads what follows an opener, calling `start_call`, `arguments` and `end_call`."""

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        """What follows the first opener."""
        raise InvalidRequest("This model's call format cannot be enforced.", "tool_choice")

    @classmethod
    def calls_grammar(cls, constraint: Constraint) -> Grammar:
        return series(GAP, cls.openers[0], cls.block_grammar(constraint))

    @classmethod
    def text_or_calls_grammar(cls, constraint: Constraint) -> Grammar:
        calls = series(Until(cls.openers[0]), cls.block_grammar(constraint))
        return one_of(Without(cls.openers), calls)

    @classmethod
    @lru_cache(maxsize=128)
    def opening_markers(cls) -> tuple[str, ...]:
        return tuple(lead + opener for opener in cls.openers for lead in ("", *cls.lead_ins))

    def parse(self) -> Reading[None]:
        markers = self.opening_markers()
        while True:
            self.unclaimed.clear()
            marker = yield from self.until(*markers, into=self.out.content)
            yield from self.attempt(self.block(marker.lstrip()))

    def attempt(self, block: Reading[None]) -> Reading[None]:
        calls_before, self.in_block = self.out.calls, True
        try:
            yield from self._unrepaired(block) if self.out.rejects else block
        except Malformed:
            self.out.flag("tool_call")
            self._leave_call()
            self.content(self.give_back())
        except Ended:
            if not self.cut_off:
                self.out.flag("tool_call")
            is_short = sum(map(len, self.unclaimed)) <= LONGEST_NAME
            if self.out.calls > calls_before and is_short:  # It is an unfinished tag, not text.
                self.unclaimed.clear()
            raise
        finally:
            self.in_block = False
            self._leave_call()

    def is_closed_by(self, marker: str) -> bool:
        """Whether it is a closing tag of the block that is being read."""
        return False

    def _unrepaired(self, block: Reading[None]) -> Reading[None]:
        """Holds calls back until their block is over, since a fault makes all of it text."""
        out, self.out = self.out, self.out.blank()
        is_sound = False
        self.start_tape()
        try:
            yield from block
            is_sound = True
        except Ended:
            is_sound = self.cut_off
            raise
        finally:
            self._leave_call()
            held, self.out, text = self.out, out, self.stop_tape()
            for kind in held.malformed:
                out.remark(kind)
            if is_sound and not held.has_fault:
                out.adopt(held)
            else:
                self.unclaimed[:] = [text]
        if held.has_fault:
            self.content(self.give_back())

    def _leave_call(self, *, is_whole: bool = False) -> None:
        if self.in_call:
            self.in_call = False
            self.call.end(is_whole=is_whole)
            self.broken_calls += self.call.is_broken

    def start_call(self, name: str) -> None:
        if not (name := name.strip()) or (self.is_trial and name not in self.tools):
            raise Malformed
        self._leave_call()
        self.unclaimed.clear()
        self.in_call = True
        self.calls_started += 1
        self.out.start_call(name)
        self.call = Arguments(self.out, name, Place.of(self.tools.get(name)))

    def arguments(self, text: str) -> None:
        self.unclaimed.clear()
        self.call.write(text)

    def end_call(self) -> None:
        self.unclaimed.clear()
        self._leave_call(is_whole=True)

    def slip(self, kind: str) -> None:
        """Before a call has started, its text may yet turn out to be none."""
        if self.in_call and not self.cut_off:
            super().slip(kind)
            self.call.is_repaired = True

    def doubt(self, doubt: Doubt) -> None:
        if self.in_call:
            self.call.values.doubt(doubt)

    def spell_value(self, text: str) -> str:
        vocabulary = self.out.vocabulary
        if not text.isascii():
            if not _symbols(vocabulary, self.value_markup).isdisjoint(text):
                self.doubt("value_markup")
            if not _symbols(vocabulary, self.call_markup).isdisjoint(text):
                self.doubt("call_markup")
        return vocabulary.from_symbols(text)

    def content(self, text: str) -> None:
        self.out.content(text)

    def stray(self, text: str) -> None:
        """Text that belongs in no call is kept as content."""
        if self.is_trial:
            raise Malformed
        self.unclaimed.clear()
        self.out.flag("tool_call")
        (self.call.add_stray if self.in_call else self.content)(text)

    def skip_to(self, *markers: str) -> Reading[str]:
        """Like `expect`, but stray text is kept as content and reading goes on."""
        self.unclaimed.clear()
        try:
            return (yield from self.expect(*markers))
        except Malformed:
            return (yield from self.until(*markers, into=self.stray))
