"""A replica's server-sent events, as steps."""

import sys
from collections.abc import Callable

import orjson

from tokenway.core.errors import Aborted, Interrupted, TokenwayError
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.traits import Traits
from tokenway.engines.replicas.wire import BROKEN, absorb, broken

_IDS = b'"token_ids":['


class TokenStream:
    """Whatever has arrived makes one step, so tokens merge only when we are behind."""

    def __init__(
        self,
        request: EngineRequest,
        size: int,
        inbox: Inbox,
        on_token: Callable[[], None],
        traits: Traits | None = None,
    ) -> None:
        self._request = request
        self._size = size
        self._inbox = inbox
        self._on_token = on_token
        self._traits = traits
        self._stop_ids = request.sampling.stop_token_ids
        self._tokens_left = request.sampling.max_tokens or sys.maxsize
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
            token_id = int(digits) if is_number else self._size
            if token_id < self._size and self._tokens_left > 1 and token_id not in self._stop_ids:
                self._tokens_left -= 1
                self._on_token()
                if not self._inbox.offer(token_id):
                    self._inbox.put(Step([token_id]))
                return
        try:
            if not self._has_failed:
                self._parse(data)
        except Aborted as error:
            if self._step.weight_versions:  # A pause for new weights: they tell of the old ones.
                self._hand_over()
            self.fail(error)
        except (TokenwayError, *BROKEN) as error:
            self.fail(error if isinstance(error, TokenwayError) else broken(error))

    def _parse(self, data: bytes) -> None:
        step, data = self._step, self._rest + data
        was_empty, self._around_id = step == Step([]), None
        *lines, self._rest = data.split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                absorb(step, orjson.loads(line[6:]), self._request, self._size)
        # The last token waits for the weights' versions and the usage, which follow at once.
        ids = step.token_ids
        if not ids or step.finish or ids[-1] in self._stop_ids or len(ids) == self._tokens_left:
            return
        token_id = ids[0]
        if was_empty and not self._rest and step == Step([token_id]) and data.count(_IDS) == 1:
            before, found, after = data.partition(b"%b%d]" % (_IDS, token_id))
            self._around_id = (before + _IDS, b"]" + after) if found else None
        self._hand_over()

    def _hand_over(self) -> None:
        step, self._step = self._step, Step([])
        if step.token_ids:
            self._tokens_left -= len(step.token_ids)
            self._on_token()
        if step.logprobs and self._traits:
            step.logprobs_mode = self._traits.logprobs_mode
        self._inbox.put(step)

    def end(self) -> None:
        if self._has_failed or not self._step.finish:
            self.fail(Interrupted("A replica closed the stream before its end."))
        else:
            self._hand_over()

    def fail(self, error: TokenwayError) -> None:
        if not self._has_failed:
            self._has_failed, self._around_id = True, None
            self._inbox.fail(error)
