"""One replica, and whether it is fit to generate. Slow, full and paused are not dead."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from contextlib import suppress

from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import Aborted, Overloaded, TokenwayError, Unavailable
from tokenway.core.peer_timeout import peer_timeout
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, PoolingInput, PoolingRequest, Step
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.connection import BAD_KEY, Connection
from tokenway.engines.replicas.http import HttpClient
from tokenway.engines.replicas.identity import Served
from tokenway.engines.replicas.other_servers import what_else
from tokenway.engines.replicas.same_vocabulary import has_vocabulary_of
from tokenway.engines.replicas.wire import BROKEN, Frontend, Paused
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

_UNCHECKED = "The replica has not been checked yet."
_TRAITS_SECONDS = 2
"""A replica joins without its traits if they take longer, as behind a long queue."""
_series_users: Counter[tuple[str, str]] = Counter()
"""After a reload, a pool that is draining may share a replica's series with its successor."""


class _TokenCounter:
    tokens = 0

    def receive(self, step: Step) -> None:
        self.tokens += len(step.token_ids)

    def shortcut(self) -> None:
        return None


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


class Replica:
    def __init__(
        self,
        settings: PipelineSettings,
        model: ModelFormat,
        url: URL,
        address: str,
    ) -> None:
        self._settings = settings
        self._model = model
        self._heard = False
        self._last_token = time.monotonic()
        self._probe: asyncio.Task[None] | None = None
        self._learning: asyncio.Task[None] | None = None
        self._rank_check: asyncio.Task[None] | None = None
        self._owned_by: object = None
        self._verdict: asyncio.Future[bool] | None = None
        self._excluded_until = 0.0
        self._reported: object = None
        key = settings.upstream_api_key
        http = HttpClient(url, address, key.get_secret_value() if key else None)
        self.connection = Connection(http, model, self._on_token)
        self.name = str(url.with_host(address).with_user(None)).rstrip("/")
        self._labels = (self.name, settings.name)
        _series_users[self._labels] += 1
        self.fault: str | None = _UNCHECKED
        self.objection: str | None = None
        """Why it does not belong in the pool, even if it is well."""
        self.served: Served | None = None
        self.context_length: int | None = None
        self.adapters: dict[str, str] = {}
        self.in_flight = 0
        self.well_since = 0.0
        """When it last recovered, or first passed a check, in Unix seconds."""
        self.checked_at = 0.0
        """When the last full check began that it passed."""
        self.is_listed = True
        self.is_leaving = False
        """Whether it was still at work after it had left its name, as a pod being drained is."""
        self.is_paused = False
        self.suspected = asyncio.Event()
        """Set from a failed request until the next check: the fault may be the request's own."""

    @property
    def problem(self) -> str | None:
        return self.fault or self.objection

    @property
    def was_checked(self) -> bool:
        return self.fault != _UNCHECKED

    def _on_token(self) -> None:
        self._heard = True
        self.is_leaving = not self.is_listed

    def report(self) -> None:
        """Logs a change of state."""
        if self.was_checked and (state := (self.problem, self.is_paused)) != self._reported:
            self._reported = state
            text = self.problem or ("paused" if self.is_paused else "in rotation")
            logger.log(
                logging.ERROR if self.problem else logging.INFO, "replica %s: %s", self.name, text
            )
            metrics.REPLICA_HEALTHY.labels(*self._labels).set(self.problem is None)

    def exclude(self, cause: str) -> None:
        """For a fault that a probe may not show. It lasts a while, or until the replica is down."""
        self.fault, self._excluded_until = cause, time.monotonic() + self._settings.quarantine
        self.report()

    async def is_well(self) -> bool:
        """As a check that starts after this call finds."""
        self._verdict = self._verdict or asyncio.get_running_loop().create_future()
        self.suspected.set()
        return await asyncio.shield(self._verdict)

    def close(self) -> None:
        self.connection.abandon_requests()
        if self._probe:
            self._probe.cancel()
        self._forget_traits()
        if self._verdict:
            self._verdict.set_result(False)
        _series_users[self._labels] -= 1
        if not _series_users[self._labels]:
            del _series_users[self._labels]
            metrics.forget(metrics.REPLICA_HEALTHY, *self._labels)

    async def check(self) -> None:
        verdict, self._verdict = self._verdict, None
        is_busy = self._heard and not (self.fault or self.is_paused or self.suspected.is_set())
        self._note_tokens()
        try:
            if is_busy:  # Its tokens show that it is well, but not which adapters it has.
                with suppress(TokenwayError, *BROKEN):
                    await asyncio.wait_for(self._list_models(), self._settings.health_interval)
                self._renew_traits()
            else:
                await self._examine()
        finally:
            if verdict:
                verdict.set_result(self.fault is None)

    async def _examine(self) -> None:
        began = time.time()
        if self.suspected.is_set():  # It may have restarted already.
            self.connection.traits.doubt()
        if fault := await self._find_fault():
            self._forget_traits()
        else:
            self.checked_at = began
            self._renew_traits()
        if self.fault and not fault:
            if self._learning:
                seconds = min(_TRAITS_SECONDS, self._settings.health_timeout)
                await asyncio.wait([self._learning], timeout=seconds)
            self.well_since = time.time()
        self.fault = fault
        self._note_tokens()
        if self._verdict is None:  # Otherwise someone waits for a further check.
            self.suspected.clear()

    def _renew_traits(self) -> None:
        """In the background, since the answers may stand in a queue."""
        traits = self.connection.traits
        if traits.are_due and not (self.is_paused or _is_running(self._learning)):
            self._learning = asyncio.create_task(traits.learn())
        if len(traits.ranks) > 1 and not _is_running(self._rank_check):
            self._rank_check = asyncio.create_task(self._check_ranks())

    async def _check_ranks(self) -> None:
        """The tokens of one rank say nothing of another."""
        with suppress(OSError):
            _, reason = await self._ask_engine(self._settings.health_timeout)
            self.connection.traits.ranks.has_stuck_one = reason not in (None, "sleeping")

    async def _ask_engine(self, seconds: float) -> tuple[int, str | None]:
        """The status is 200 if every rank answers in time. Otherwise vLLM gives a reason."""
        status, reply = await self.connection.ask(f"/health_generate?timeout_s={seconds:.3f}")
        return status, reply.get("reason") if isinstance(reply, dict) else None

    def _forget_traits(self) -> None:
        for task in filter(None, (self._learning, self._rank_check)):
            task.cancel()
        self._learning = self._rank_check = None
        self.connection.traits.forget()

    def _note_tokens(self) -> None:
        if self._heard:
            self._heard, self._last_token = False, time.monotonic()

    async def _find_fault(self) -> str | None:
        seconds = self._settings.health_timeout
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with peer_timeout(seconds):
                await self._identify()
                if time.monotonic() >= self._excluded_until:
                    self.is_paused = await self._sign_of_life(deadline)
            return self.fault if time.monotonic() < self._excluded_until else None
        except TokenwayError as error:
            return self._what_else() or error.message
        except TimeoutError:
            if self._heard:  # The probe merely stands in a long queue.
                return self.fault
            self.connection.abandon_requests()
            self._drop_probe()
            return f"The replica gave no token in {seconds:g} s."
        except OSError as error:
            self._excluded_until = 0
            return f"The replica cannot be reached ({type(error.__cause__ or error).__name__})."
        except BROKEN:
            return self._what_else() or "The replica is not vLLM: its replies have another shape."

    def _what_else(self) -> str | None:
        return None if self.well_since else what_else(self._owned_by)

    async def _list_models(self) -> Json:
        """Returns the card of the model itself."""
        status, reply = await self.connection.ask("/v1/models")
        if status != 200:
            raise Unavailable(BAD_KEY if status in (401, 403) else f"/v1/models gave {status}.")
        card, *others = reply["data"]
        self.adapters = {
            str(other["id"]): str(other.get("root") or other["id"])
            for other in others
            if other.get("parent")
        }
        return dict(card)

    async def _identify(self) -> None:
        self._owned_by = None
        card = await self._list_models()
        self._owned_by = card.get("owned_by")
        served = Served(str(card["id"]), str(card.get("root") or card["id"]))
        self.context_length = card.get("max_model_len")
        self.connection.frontend = Frontend(served.id, self._owned_by == "vllm-frontend-rs")
        is_new = self.fault is not None or served != self.served
        if is_new and not await has_vocabulary_of(self._model, self.connection, served.id):
            raise Unavailable("The replica serves another vocabulary than the gateway's model has.")
        if served != self.served:
            self._forget_traits()
        self.served = served

    async def _sign_of_life(self, deadline: float) -> bool:
        """Returns whether the replica is paused. Raises if it is neither that nor at work.

        A token is the best sign. Failing that, vLLM's engine answers /health_generate between two
        steps, so it does during a long prefill, and does not when it hangs.
        """
        if self._probe is None or self._probe.done():
            self._drop_probe()
            self._probe = asyncio.create_task(self._ask_for_token())
        probe, loop = self._probe, asyncio.get_running_loop()
        await asyncio.wait([probe], timeout=min(1, self._settings.health_timeout / 4))
        if not probe.done() or isinstance(probe.exception(), Aborted):
            patience = max(0.01, 0.9 * (deadline - loop.time()))
            status, reason = await self._ask_engine(patience)
            if reason == "sleeping":
                self._last_token = time.monotonic()
                return True
            # Loading weights keeps a paused engine from answering.
            is_at_work = status == 200 or (self.is_paused and reason == "probe_timeout")
            is_stuck = time.monotonic() - self._last_token > self._settings.busy_timeout
            if is_at_work and not is_stuck and not probe.done():
                return status != 200
        try:
            await asyncio.shield(probe)
        except Paused:
            self._last_token = time.monotonic()
            return True
        except Overloaded:
            self._last_token = time.monotonic()
        return False

    def _drop_probe(self) -> None:
        probe, self._probe = self._probe, None
        if probe and not probe.cancel():
            with suppress(asyncio.CancelledError):
                probe.exception()  # Otherwise asyncio would log it as never seen.

    async def _ask_for_token(self) -> None:
        prompt = self._model.encode_raw("ping", add_bos=True)
        id = f"probe-{secrets.token_hex(8)}"
        if self._model.purpose != "generate":
            pooling = PoolingRequest(id, [PoolingInput(prompt, texts=("ping", "ping"))])
            await self.connection.pool(pooling)
            return
        counter = _TokenCounter()
        # Under --return-sampling-mask, vLLM refuses a request without `top_k`.
        request = EngineRequest(id, prompt, Sampling(max_tokens=1, top_k=1))
        await self.connection.push(request, Inbox(counter, is_watched=True))
        if not counter.tokens:
            raise Unavailable("The replica answers, but yields no tokens.")
