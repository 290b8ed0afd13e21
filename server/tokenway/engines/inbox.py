"""Takes one request's steps from the callback that reads an engine to `Engine.generate`."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from tokenway.engines.base import EngineRequest, Shortcut, Step

_LONGEST_STEP = 64
"""Tokens. A step is parsed in one go, and many choices can get theirs at the same time."""


class Inbox:
    """While its reader is behind, steps wait here, merged into few."""

    def __init__(self, request: EngineRequest) -> None:
        self._loop = asyncio.get_running_loop()
        self._find_shortcut = request.find_shortcut
        self._shortcut: Shortcut | None = None
        """Only while the reader waits, and no step does."""
        self._is_watched = request.is_watched
        self._steps: deque[Step] = deque()
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._has_begun = self._has_ended = False
        self.tokens = 0
        """How many have come, those that took the shortcut too."""
        self.on_backlog: Callable[[bool], None] | None = None
        """Learns when many tokens are waiting, and when they no longer are."""

    def offer(self, token_id: int) -> bool:
        """For a step of one token and nothing else. If this returns False, `put` the step."""
        try:
            if self._shortcut is None or not self._shortcut(token_id):
                return False
        except Exception as error:  # It is this request's alone, and not the caller's.
            self.fail(error)
        self.tokens += 1
        return True

    def put(self, step: Step) -> None:
        steps, self._shortcut = self._steps, None
        self.tokens += len(step.token_ids)
        if steps and len(steps[-1].token_ids) < _LONGEST_STEP:
            steps[-1].extend(step)
        else:
            steps.append(step)
        if len(steps) > 1 and self.on_backlog:
            self.on_backlog(True)
        if self._is_watched or not self._has_begun or step.finish or len(steps) > 1:
            self._wake()

    def fail(self, error: Exception) -> None:
        """The reader gets it after the steps that came before it."""
        self._error, self._shortcut = self._error or error, None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        if self._has_ended:
            raise StopAsyncIteration
        if self._steps and self._has_begun:
            await asyncio.sleep(0)  # Other requests get their turns between two steps.
        elif not (self._steps or self._error):
            if self.on_backlog:
                self.on_backlog(False)
            self._shortcut = self._find_shortcut() if self._is_watched else None
            self._waiter = self._loop.create_future()
            try:
                await self._waiter
            finally:
                self._shortcut = None
        if self._error and not self._steps:
            raise self._error
        step = self._steps.popleft()
        self._has_begun, self._has_ended = True, step.finish is not None
        return step
