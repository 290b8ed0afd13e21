"""Reads calls in any of the usual shapes, for text that does not fit the model's own format.

<toolcall><invoke name="now"/></toolcall>
[book(guests=4), {"name": "now", "arguments": {}}]
"""

from functools import lru_cache
from string import digits

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.drifted_tags import read_head, read_tag, read_wrapper, skip_closers
from tokenway.parsers.json_calls import USUAL_KEYS, JsonToolParser, survey
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.shapes import LiteralCalls, Shape
from tokenway.parsers.tagged_shapes import Tagged

_PYTHON = LiteralCalls(
    CallFormat(
        shape="literal",
        call="{name}({arguments})",
        argument="{key}={value}",
        argument_separator=",",
    )
)
_TAGGED = Tagged(
    CallFormat(
        shape="tagged",
        call="<function={name}>{arguments}</function>",
        argument="<parameter={key}>\n{value}\n</parameter>",
    )
)
_NAME_PREFIXES = ("", "call:", "functions.")
_FENCES = ("```json", "```python", "```xml", "```")


@lru_cache(maxsize=64)
def _python_beside(own: Shape) -> LiteralCalls:
    """A model that falls into Python's brackets may keep its own markers around strings."""
    return LiteralCalls(_PYTHON.form.but(string=own.form.string))


def read_tool_name(parser: JsonToolParser) -> Reading[str]:
    """Gives up at the first character that fits no tool, since an answer is being held back."""
    yield from parser.peek()
    names = {prefix + name: name for name in parser.tools for prefix in _NAME_PREFIXES}
    text, candidates = "", list(names)
    while True:
        character = yield from parser.optional(parser.read_character())
        longer = [name for name in candidates if character and name.startswith(text + character)]
        if not (character and longer):
            break
        text, candidates = text + character, longer
    if character:
        parser.rewind(-1)
    if text not in names:
        raise Malformed
    return names[text]


def read_drifted(
    parser: JsonToolParser, own: Shape, *, is_opened: bool, is_alone: bool, is_quoted: bool
) -> Reading[None]:
    """Raises `Malformed` unless each call is whole, and has all that its tool requires.

    With no markup at all, calls count only if the answer `is_alone`, with no text before them.
    A fence after calls that `is_quoted` ends their code block, and so shows them to be examples.
    """
    fences = _FENCES * (is_opened and not is_quoted)
    is_marked = is_opened
    while True:
        if (yield from parser.optional(read_wrapper(parser))):
            is_marked = True
        elif not (yield from parser.skip("[", *fences)):
            break
    while True:
        has_head = yield from _read_call(parser, own, is_marked=is_marked)
        last_fence = _FENCES[-1:] * (is_marked and not is_quoted)
        is_closed = yield from skip_closers(parser, *")]}", *fences, *last_fence)
        parser.out.flag("tool_call")
        parser.end_call()
        if parser.call.is_broken or not parser.call.has_required:
            raise Malformed
        if not (is_marked or is_alone or has_head or is_closed):
            raise Malformed
        yield from parser.skip(",", ";")
        if is_closed or (yield from parser.is_at_end()) or (yield from parser.look(*parser.starts)):
            parser.unclaimed.clear()
            return


def _read_call(parser: JsonToolParser, own: Shape, *, is_marked: bool) -> Reading[bool]:
    """Returns whether a tag named the tool."""
    if own.head.first_tags and (found := (yield from parser.optional(own.read_head(parser)))):
        yield from _read_body(parser, own, found)
        return True
    if head := (yield from parser.optional(read_head(parser))):
        name, is_closed = head
        if is_closed:
            parser.start_call(name)
        else:
            yield from _read_body(parser, own, name)
        return True
    if not (yield from parser.look("{")):
        name = yield from _read_bare_head(parser, is_marked=is_marked)
        yield from _read_body(parser, own, name)
    elif parser.recipient and not (yield from parser.ahead(_names_a_tool(parser))):
        yield from _read_body(parser, own, parser.recipient)
    else:
        yield from parser.expect("{")
        yield from parser.call_members(unmarked=not is_marked, keys=USUAL_KEYS)
    return False


def _names_a_tool(parser: JsonToolParser) -> Reading[bool]:
    yield from parser.expect("{")
    return bool((yield from survey(parser, parser.json, USUAL_KEYS, unmarked=True)))


def _read_bare_head(parser: JsonToolParser, *, is_marked: bool) -> Reading[str]:
    """A name, and what formats put between it and the arguments."""
    if is_marked:
        yield from parser.optional(_read_kind(parser))
    name = yield from read_tool_name(parser)
    yield from parser.accept(".call")
    if is_marked:
        while (yield from parser.accept(":", *digits)):
            pass
        yield from parser.optional(_read_separator(parser))
        yield from parser.skip(*_FENCES)
        if (yield from parser.is_at_end()) and not parser.cut_off:
            return name
    # A name alone may be an answer.
    if (yield from parser.peek()) not in "({" and not (is_marked and (yield from _has_tag(parser))):
        raise Malformed
    return name


def _has_tag(parser: JsonToolParser) -> Reading[bool]:
    if (yield from parser.ahead(skip_closers(parser))):
        return False
    return bool((yield from parser.ahead(read_tag(parser))))


def _read_kind(parser: JsonToolParser) -> Reading[None]:
    yield from parser.expect("function")
    yield from _read_separator(parser)


def _read_separator(parser: JsonToolParser) -> Reading[None]:
    """A control token that stands before a name or before JSON."""
    tag = yield from read_tag(parser)
    if tag not in parser.out.vocabulary or tag in parser.closers:
        raise Malformed
    if not ((yield from parser.look("{")) or (yield from parser.ahead(read_tool_name(parser)))):
        raise Malformed


def _read_body(parser: JsonToolParser, own: Shape, name: str) -> Reading[None]:
    if isinstance(own, LiteralCalls) and (yield from parser.skip(own.bracket)):
        shape: Shape = own
    elif (yield from parser.skip(_PYTHON.bracket)):
        shape = _python_beside(own)
    else:
        shape = own if isinstance(own, Tagged) else _TAGGED
    yield from shape.read_body(parser, name, is_sure=True)
