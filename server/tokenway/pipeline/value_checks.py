"""Checks each value of an output against its schema, before the client learns that it is whole.

A grammar holds some keywords only loosely, and a half-written answer has no grammar at all.
"""

import json
from typing import NamedTuple

from tokenway.core.adjustments import Adjustments
from tokenway.core.errors import InvalidOutput, InvalidRequest
from tokenway.core.events import CallArguments, CallStart, Content, Finish
from tokenway.engines.base import Shortcut
from tokenway.formats.reader import PlainTokens, Reader
from tokenway.parsers.constraint import Constraint
from tokenway.pipeline.choice import Delta, Outlet, Pace

_MOST_BLANK_TOKENS = 256
"""xgrammar allows any whitespace between values, and a model that is stuck writes nothing else."""


class Demands(NamedTuple):
    """What every output of a request is checked against."""

    constraint: Constraint
    adjustments: Adjustments
    """It has the request's own names for the fields that an error speaks of."""
    prefill: str = ""
    """The start of the content, which the request wrote."""


class CheckedOutlet(Outlet):
    """For one output. It raises `InvalidOutput` in place of the delta that ends a wrong value."""

    def __init__(self, outlet: Outlet, demands: Demands, reader: Reader) -> None:
        self._outlet = outlet
        self._constraint, self._adjustments, self._prefill = demands
        self._reader = reader
        self._content: list[str] = []
        self._call: tuple[str, list[str]] | None = None
        """The name and the arguments of the one that has not been checked yet."""
        self._has_calls = False
        self._blank_tokens = 0

    def shortcut(self, index: int, plain: PlainTokens, pace: Pace) -> Shortcut | None:
        must_see = self._call or (plain.kind is Content and self._constraint.checks)
        return None if must_see else self._outlet.shortcut(index, plain, pace)

    async def deliver(self, delta: Delta) -> None:
        self._count_blanks(delta)
        for event in delta.events:
            if isinstance(event, CallArguments):
                if self._call:
                    self._call[1].append(event.text)
                continue
            if self._call:
                await self._check_call(*self._call)
                self._call = None
            if isinstance(event, CallStart):
                self._call, self._has_calls = (event.name, []), True
            elif isinstance(event, Content) and self._constraint.checks:
                self._content.append(event.text)
        # What was cut off says so, and is no success.
        if delta.finish and delta.finish.reason != "length":
            await self._check_end(delta.finish)
        await self._outlet.deliver(delta)

    def _count_blanks(self, delta: Delta) -> None:
        if self._reader.parser.thinking or not (self._call or self._constraint.checks):
            return
        for data in map(self._reader.out.vocabulary.bytes_of, delta.token_ids):
            self._blank_tokens = self._blank_tokens + 1 if data.isspace() else 0
        if self._blank_tokens > _MOST_BLANK_TOKENS:
            message = "The model wrote only whitespace where the schema demands more."
            raise self._invalid(message, "tools" if self._call else "response_format")

    def _invalid(self, message: str, field: str) -> InvalidRequest:
        return self._adjustments.respelled(InvalidOutput(message, field))

    async def _check_call(self, name: str, arguments: list[str]) -> None:
        if not (tool := next((t for t in self._constraint.tools if t.name == name), None)):
            raise self._invalid("The model called a tool that it may not call.", "tools")
        if fault := await tool.check.fault_in("".join(arguments)):
            message = f"The model's call of {name!r} does not fit the tool's schema: {fault}."
            raise self._invalid(message, "tools")

    async def _check_end(self, finish: Finish) -> None:
        if self._call:
            await self._check_call(*self._call)
        if self._has_calls:
            return
        if self._constraint.must_call:
            raise self._invalid("The model made no call, though one is demanded.", "tool_choice")
        content = "".join(self._content).removesuffix(self._reader.included_stop)
        for field, schema, is_json in self._constraint.checks:
            text = self._prefill + content if field == "response_format" else content
            if fault := await schema.fault_in(text if is_json else json.dumps(text)):
                cut = "" if finish.matched is None else " One of the request's stops ended it."
                message = f"The model's answer does not fit `{field}`: {fault}.{cut}"
                raise self._invalid(message, field)
