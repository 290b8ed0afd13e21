"""A replica's server-sent events, as steps."""

from collections.abc import Callable

import orjson

from tokenway.core.errors import Interrupted, TokenwayError
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.inbox import Inbox
from tokenway.engines.upstream.wire import BROKEN, absorb, broken

_IDS = b'"token_ids":['


class TokenStream:
    """Whatever has arrived makes one step, so tokens merge only when we are behind."""

    def __init__(
        self, request: EngineRequest, size: int, inbox: Inbox, on_token: Callable[[], None]
    ) -> None:
        self._request = request
        self._size = size
        self._inbox = inbox
        self._on_token = on_token
        self._step = Step([])
        self._rest = b""
        self._has_failed = False
        self._around_id: tuple[bytes, bytes] | None = None
        """The text before and after the id in an event that held one token and nothing else."""

    def feed(self, data: bytes) -> None:
        if self._around_id:
            before, after = self._around_id
            digits = data[len(before) : -len(after)]
            is_alike = data.startswith(before) and data.endswith(after)
            is_number = is_alike and len(digits) < 9 and digits.isdigit()
            if is_number and (token_id := int(digits)) < self._size:
                self._on_token()
                if not self._inbox.offer(token_id):
                    self._inbox.put(Step([token_id]))
                return
        try:
            if not self._has_failed:
                self._parse(data)
        except (TokenwayError, *BROKEN) as error:
            self.fail(error if isinstance(error, TokenwayError) else broken(error))

    def _parse(self, data: bytes) -> None:
        step, data = self._step, self._rest + data
        was_empty, self._around_id = step == Step([]), None
        *lines, self._rest = data.split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                absorb(step, orjson.loads(line[6:]), self._request, self._size)
        # The last step waits for the usage, which follows at once.
        if not step.token_ids or step.finish:
            return
        token_id = step.token_ids[0]
        if was_empty and not self._rest and step == Step([token_id]) and data.count(_IDS) == 1:
            before, found, after = data.partition(b"%b%d]" % (_IDS, token_id))
            self._around_id = (before + _IDS, b"]" + after) if found else None
        self._step = Step([])
        self._on_token()
        self._inbox.put(step)

    def end(self) -> None:
        if self._has_failed or not self._step.finish:
            self.fail(Interrupted("A replica closed the stream before its end."))
            return
        if self._step.token_ids:
            self._on_token()
        self._inbox.put(self._step)

    def fail(self, error: TokenwayError) -> None:
        if not self._has_failed:
            self._has_failed, self._around_id = True, None
            self._inbox.fail(error)
