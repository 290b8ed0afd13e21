"""The call parser that declarations drive."""

import re
from collections.abc import Callable

from tokenway.core.grammar import Grammar, Pattern, Until, Without, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.drift.search import CallSearch
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.shapes.base import Shape
from tokenway.parsers.shapes.json_arguments import JsonObject, NameThenJson
from tokenway.parsers.shapes.literal import LiteralCalls
from tokenway.parsers.shapes.nested import NestedTags
from tokenway.parsers.shapes.tagged import Tagged
from tokenway.parsers.tools import ToolParser

_SHAPES: dict[str, Callable[[CallFormat], Shape]] = {
    "json-object": JsonObject,
    "json-array": JsonObject,
    "name-then-json": NameThenJson,
    "tagged": Tagged,
    "nested-tags": NestedTags,
    "literal": LiteralCalls,
}
_GAP = Pattern(r"[ \n]{0,4}")
"""Room for what ends a thought and what leads to calls."""


class DeclaredCalls(CallSearch):
    """Reads any of its formats. A grammar demands the first, or another with the same opener."""

    def parse(self) -> Reading[None]:
        if bare := [shape for shape in self.shapes if not shape.opener]:
            yield from self.attempt(self._first_that_fits(bare, is_opened=False))
        yield from self.search()

    def own_block(self, opener: str) -> Reading[None]:
        return self._first_that_fits(self.by_opener[opener], is_opened=True)

    def _first_that_fits(self, shapes: list[Shape], *, is_opened: bool) -> Reading[None]:
        """Until a call has started, nothing has been passed on, so another format can be tried."""
        before = self.calls_started
        for shape in shapes:
            opener = self.unclaimed[:1] if is_opened else []
            self.rewind()
            try:
                yield from shape.read_block(self)
                return
            except (Malformed, Ended):
                is_last = shape is shapes[-1] and (shape.is_marked or self.is_trial)
                if self.calls_started > before or is_last:
                    raise
                self.rewind()
                if opener:
                    yield from self.accept(self.out.vocabulary.from_symbols(opener[0]))
        self.content(self.give_back())

    def finish(self, *, cut_off: bool) -> None:
        if self.in_call:
            self.drop_cut_marker(*(tag for shape in self.shapes for tag in shape.value_closers))
        super().finish(cut_off=cut_off)

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        first, *others = cls.shapes
        alike = [s for s in others if s.opener == first.opener and s.form.use == "write"]
        return one_of(*(shape.block_grammar(constraint) for shape in (first, *alike)))

    @classmethod
    def calls_grammar(cls, constraint: Constraint) -> Grammar:
        return series(_GAP, cls.shapes[0].opener or "", cls.block_grammar(constraint))

    @classmethod
    def text_or_calls_grammar(cls, constraint: Constraint) -> Grammar:
        names = [tool.name for tool in constraint.tools]
        openers = (*cls.openers, *(o for shape in cls.shapes for o in shape.named_openers(names)))
        if opener := cls.shapes[0].opener:
            others = tuple(other for other in openers if other != opener)
            calls = series(Until(opener, without=others), cls.block_grammar(constraint))
            return one_of(Without(openers), calls)
        # Text must not start as a bare call could.
        starts = "".join(sorted({"{", "[", *(opener[0] for opener in openers)}))
        first = one_of(Pattern(rf"[^{re.escape(starts)} \t\r\n]"), Pattern(r"\[[0-9\"'\]-]"))
        return one_of(series(first, Without(openers)), cls.calls_grammar(constraint))


def _value_markup(form: CallFormat) -> str:
    """A wrapper that is written at will is there so that a string can hold the other tags."""
    return form.string or form.argument


def call_parser(*forms: CallFormat) -> type[DeclaredCalls]:
    """Raises `ValueError` for a format whose patterns do not suit its shape."""

    class Parser(DeclaredCalls):
        shapes = tuple(_SHAPES[form.shape](form) for form in forms)
        openers = tuple(dict.fromkeys(shape.opener for shape in shapes if shape.opener))
        all_starts = tuple(dict.fromkeys(tag for shape in shapes for tag in shape.starts))
        all_closers = tuple(dict.fromkeys(tag for shape in shapes for tag in shape.closers))
        lead_ins = tuple({form.lead[at:] for form in forms for at in range(len(form.lead))})
        hint = forms[0].hint
        value_markup = "".join(map(_value_markup, forms))
        call_markup = "".join(form.block + form.call + form.argument for form in forms)

    return Parser


def call_formats(parser: type[ToolParser] | None) -> tuple[CallFormat, ...]:
    """Empty for a parser that is written as code."""
    is_declared = parser is not None and issubclass(parser, DeclaredCalls)
    return tuple(shape.form for shape in getattr(parser, "shapes", ()) if is_declared)
