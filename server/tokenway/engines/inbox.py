"""Takes one request's steps from the loop that reads an engine to their receiver."""

import asyncio
from collections import deque
from collections.abc import Callable

from tokenway.engines.base import Pending, Receiver, Shortcut, Step

_LONGEST_STEP = 64
"""Tokens. A step is parsed in one go, and many choices can get theirs at the same time."""


class Inbox:
    """While the receiver keeps up, `put` calls it, and no task wakes.

    Otherwise steps wait here, merged into few, for the task that runs `deliver`.
    """

    def __init__(self, receiver: Receiver, *, is_watched: bool) -> None:
        self._shortcut: Shortcut | None = None
        """Only while `deliver` waits, and no step does."""
        self._receiver = receiver
        self._is_watched = is_watched
        self._steps: deque[Step] = deque()
        self._error: Exception | None = None
        self._waiter: asyncio.Future[Pending] | None = None
        self.has_delivered = False
        self.on_backlog: Callable[[bool], None] | None = None
        """Learns when many tokens are waiting, and when they no longer are."""

    def offer(self, token_id: int) -> bool:
        """For a step of one token and nothing else. If this returns False, `put` the step."""
        try:
            return self._shortcut is not None and self._shortcut.take(token_id)
        except Exception as error:
            self._break_off(error)
            return True

    def put(self, step: Step, *, may_merge: bool = False) -> None:
        """`may_merge` says that the next step has arrived already."""
        waiter, steps, self._shortcut = self._waiter, self._steps, None
        is_due = self._is_watched or not self.has_delivered
        if is_due and waiter and not (waiter.done() or step.finish or may_merge):
            self.has_delivered = True
            try:
                if pending := self._receiver.receive(step):
                    waiter.set_result(pending)
                elif self._is_watched:
                    self._shortcut = self._receiver.shortcut()
            except Exception as error:
                self._break_off(error)
            return
        if steps and len(steps[-1].token_ids) < _LONGEST_STEP:
            steps[-1].extend(step)
        else:
            steps.append(step)
        if len(steps) > 1 and self.on_backlog:
            self.on_backlog(True)
        if is_due or step.finish or len(steps) > 1:
            self._wake()

    def fail(self, error: Exception) -> None:
        """`deliver` raises it, after the steps that came before it."""
        self._error, self._shortcut = self._error or error, None
        self._wake()

    def _break_off(self, error: Exception) -> None:
        """The receiver has raised it, and gets no more."""
        self._shortcut = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(error)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def deliver(self) -> None:
        """Returns after the last step."""
        while True:
            while self._steps:
                step, self.has_delivered = self._steps.popleft(), True
                if pending := self._receiver.receive(step):
                    await pending()
                if step.finish:
                    return
                if self._steps:
                    await asyncio.sleep(0)
            if error := self._error:
                self._error = None  # The request may be tried again elsewhere.
                raise error
            if self.on_backlog:
                self.on_backlog(False)
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                pending = await self._waiter
            finally:
                self._shortcut = None
            if pending:
                await pending()
