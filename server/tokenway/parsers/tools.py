"""What every tool-call parser is."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tokenway.core.conversation import Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import Grammar, Until, Without, one_of, series
from tokenway.parsers.constraint import GAP, Constraint
from tokenway.parsers.output import Output
from tokenway.parsers.scanner import Ended, Malformed, Reading, Scanner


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

    def __init__(self, out: Output, tools: Sequence[Tool]) -> None:
        super().__init__(out)
        self.tools = {tool.name: tool for tool in tools}
        self.in_call = False
        self.recipient: str | None = None
        """Set where a message's header says that a call follows. Empty if it names no tool."""
        self._stray: list[str] = []
        """Text from inside a call. It follows the call, whose arguments must come in one run."""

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
    def opening_markers(cls) -> list[str]:
        return [lead + opener for opener in cls.openers for lead in ("", *cls.lead_ins)]

    def parse(self) -> Reading[None]:
        markers = self.opening_markers()
        while True:
            self.unclaimed.clear()
            marker = yield from self.until(*markers, into=self.out.content)
            yield from self.attempt(self.block(marker.lstrip()))

    def attempt(self, block: Reading[None]) -> Reading[None]:
        calls_before = self.out.calls
        try:
            yield from block
        except Malformed:
            self.out.flag("tool_call")
            self.out.content(self.give_back())
        except Ended:
            if not self.cut_off:
                self.out.flag("tool_call")
            if self.out.calls > calls_before:  # What is left is an unfinished tag, not text.
                self.unclaimed.clear()
            raise
        finally:
            self._leave_call()

    def _leave_call(self) -> None:
        self.in_call = False
        if self._stray:
            self.out.content("".join(self._stray))
            self._stray.clear()

    def start_call(self, name: str) -> None:
        if not name.strip():
            raise Malformed
        self.unclaimed.clear()
        self.in_call = True
        self.out.start_call(name.strip())

    def arguments(self, text: str) -> None:
        self.unclaimed.clear()
        self.out.arguments(text)

    def end_call(self) -> None:
        self.unclaimed.clear()
        self.out.end_call()
        self._leave_call()

    def skip_to(self, *markers: str) -> Reading[str]:
        """Like `expect`, but stray text is kept as content and reading goes on."""
        self.unclaimed.clear()
        try:
            return (yield from self.expect(*markers))
        except Malformed:
            self.out.flag("tool_call")
            sink = self._stray.append if self.in_call else self.out.content
            return (yield from self.until(*markers, into=sink))
