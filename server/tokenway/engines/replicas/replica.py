"""One replica, and whether it is fit to generate. Slow, full and paused are not dead."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from yarl import URL

from tokenway.config.settings import PipelineSettings
from tokenway.core import metrics
from tokenway.core.errors import (
    Aborted,
    CommandFailed,
    Overloaded,
    Paused,
    TokenwayError,
    Unavailable,
)
from tokenway.core.peer_timeout import peer_timeout
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, PoolingInput, PoolingRequest
from tokenway.engines.control import FIRST_VERSION, Command
from tokenway.engines.replicas.dialect import BAD_KEY, BROKEN, Description, Dialect
from tokenway.engines.replicas.http import HttpClient
from tokenway.engines.replicas.identity import Served
from tokenway.engines.replicas.sglang.dialect import SglangDialect
from tokenway.engines.replicas.vllm.dialect import VllmDialect
from tokenway.engines.routing.ranks import Ranks
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.plain import PROBE

logger = logging.getLogger(__name__)

DIALECTS: tuple[type[Dialect], ...] = (VllmDialect, SglangDialect)
"""The first is also tried on a server that none knows, since a proxy may pass under any name."""
_OTHER_SERVERS = {
    "llamacpp": "llama.cpp",
    "library": "Ollama",
    "tokenway": "another tokenway",
}
_UNCHECKED = "The replica has not been checked yet."
_TRAITS_SECONDS = 2
"""A replica joins without its traits if they take longer, as behind a long queue."""
_VERSION_SECONDS = 1
_series_users: Counter[tuple[str, str]] = Counter()
"""After a reload, a pool that is draining may share a replica's series with its successor."""


class Replica:
    def __init__(
        self,
        settings: PipelineSettings,
        model_format: ModelFormat,
        url: URL,
        address: str,
        *,
        is_controlled: bool = False,
    ) -> None:
        self._is_controlled = is_controlled
        self._commands = 0
        """How many it is running."""
        self._version_asked = 0.0
        self._settings = settings
        self._model_format = model_format
        self._heard = False
        self._last_token = time.monotonic()
        self._probe: asyncio.Task[None] | None = None
        self._learning: asyncio.Task[None] | None = None
        self._owned_by: object = None
        self._verdict: asyncio.Future[bool] | None = None
        self._excluded_until = 0.0
        self._reported: object = None
        key = settings.upstream_api_key
        self._http = HttpClient(url, address, key.get_secret_value() if key else None)
        self.dialect = DIALECTS[0](self._http, settings, model_format, self._on_token)
        self.name = str(url.with_host(address).with_user(None)).rstrip("/")
        self._labels = (self.name, settings.name)
        _series_users[self._labels] += 1
        self.fault: str | None = _UNCHECKED
        self.objection: str | None = None
        """Why it does not belong in the pool, even if it is well."""
        self.lag: str | None = None
        """Why its weights are not the current ones."""
        self.weight_version: str | None = None
        """The last that it has told. Only asked for under `--engine-control`."""
        self.served: Served | None = None
        self.context_length: int | None = None
        self.adapters: dict[str, str] = {}
        self.in_flight = 0
        self.ranks = Ranks(self.name)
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
        return self.fault or self.objection or self.lag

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

    async def send(self, command: Command) -> Any:
        """Its engine may be silent meanwhile, as while it loads weights, without being failed."""
        self._commands += 1
        try:
            async with asyncio.timeout(self._settings.busy_timeout):
                return await self.dialect.send(command)
        except OSError as error:
            cause = type(error.__cause__ or error).__name__
            raise Unavailable(f"The replica cannot be reached ({cause}).") from None
        finally:
            self._commands -= 1
            self.ranks.note(command)
            self._last_token = time.monotonic()

    async def look_again(self) -> None:
        """Notes what a command may have changed. Whatever fails here is left to the next check."""
        with suppress(TokenwayError, *BROKEN):
            async with peer_timeout(self._settings.health_timeout):
                await self._describe()
                await self._read_version()
                self.is_paused = (await self.dialect.send(Command("/is_paused")))["is_paused"]

    async def _read_version(self) -> None:
        if not self._is_controlled:
            return
        asked = time.monotonic()
        try:
            version = str((await self.dialect.send(Command("/weight_info")))["weight_version"])
        except CommandFailed:  # It has no such route, and so the weights of its start.
            version = FIRST_VERSION
        if asked >= self._version_asked:  # An answer that was overtaken would look like an update.
            self.weight_version, self._version_asked = version, asked

    def close(self) -> None:
        self._http.close()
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
                    async with asyncio.timeout(self._settings.health_interval):
                        await self._describe()
                        await self._read_version()
                self._renew_traits()
            else:
                await self._examine()
        finally:
            if verdict:
                verdict.set_result(self.fault is None)

    async def _examine(self) -> None:
        began = time.time()
        if self.suspected.is_set():  # It may have restarted already.
            self.dialect.doubt(is_gone=False)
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
        if not self.is_paused and (self._learning is None or self._learning.done()):
            self._learning = asyncio.create_task(self.dialect.learn(self._settings.health_timeout))

    def _forget_traits(self) -> None:
        if self._learning:
            self._learning.cancel()
        self._learning = None
        self.dialect.doubt(is_gone=True)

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
                if self.fault:  # It may have restarted, so it does not join before it has told.
                    await self._read_version()
            with suppress(TimeoutError):  # An engine that is loading weights does not answer.
                await asyncio.wait_for(self._read_version(), min(_VERSION_SECONDS, seconds))
            return self.fault if time.monotonic() < self._excluded_until else None
        except TokenwayError as error:
            return self._what_else() or error.message
        except TimeoutError:
            if self._heard:  # The probe merely stands in a long queue.
                return self.fault
            self._http.close()  # A node that vanishes closes no connection.
            self._drop_probe()
            return f"The replica gave no token in {seconds:g} s."
        except OSError as error:
            self._excluded_until = 0
            return f"The replica cannot be reached ({type(error.__cause__ or error).__name__})."
        except BROKEN:
            return self._what_else() or _cannot_be_one("a server whose replies have another shape")

    def _what_else(self) -> str | None:
        """For a server that no dialect knows, and that has never passed a check."""
        if self.well_since or self._owned_by in (None, *self.dialect.owners):
            return None
        unknown = f"a server whose models are owned by {self._owned_by!r}"
        return _cannot_be_one(_OTHER_SERVERS.get(str(self._owned_by), unknown))

    async def _describe(self) -> Description:
        self._owned_by = None
        status, reply = await self._http.ask("/v1/models")
        if status == 404:
            raise Unavailable(_cannot_be_one("a server without /v1/models"))
        if status != 200:
            raise Unavailable(BAD_KEY if status in (401, 403) else f"/v1/models gave {status}.")
        self._owned_by = reply["data"][0].get("owned_by")
        kind = next((kind for kind in DIALECTS if self._owned_by in kind.owners), DIALECTS[0])
        if type(self.dialect) is not kind:
            self._forget_traits()
            self.dialect = kind(self._http, self._settings, self._model_format, self._on_token)
        description = await self.dialect.describe(reply["data"])
        self.adapters = description.adapters
        return description

    async def _identify(self) -> None:
        served, self.context_length, _ = await self._describe()
        is_new = self.fault is not None or served != self.served
        if is_new and not await self._has_our_vocabulary():
            raise Unavailable("The replica serves another vocabulary than the gateway's model has.")
        if served != self.served:
            self._forget_traits()
        self.served = served

    async def _has_our_vocabulary(self) -> bool:
        """True also where it cannot be told, as on a replica without a tokenizer."""
        model_format, tokenize = self._model_format, self.dialect.tokenize
        # Relatives such as DeepSeek R1 and V3.2 differ only in their added tokens.
        text, controls = "".join(PROBE), "".join(list(model_format.vocabulary.controls)[:2000])
        if (theirs := await tokenize(text + controls)) is None:
            logger.debug("a replica cannot tokenise, so its vocabulary is unchecked")
            return True
        if theirs == model_format.encode_raw(text + controls, add_bos=False).tolist():
            return True
        # mistral-common reads control strings as text, even EOS, so there only text is compared.
        if model_format.files.special_id("eos_token") in theirs:
            return False
        return await tokenize(text) == model_format.encode_raw(text, add_bos=False).tolist()

    async def _sign_of_life(self, deadline: float) -> bool:
        """Returns whether the replica is paused. Raises if it is neither that nor at work.

        A token is the best sign. Failing that, as behind a long prefill, the engine is asked.
        """
        if self._probe is None or self._probe.done():
            self._drop_probe()
            self._probe = asyncio.create_task(self._ask_for_token())
        probe, loop = self._probe, asyncio.get_running_loop()
        await asyncio.wait([probe], timeout=min(1, self._settings.health_timeout / 4))
        if not probe.done() or isinstance(probe.exception(), Aborted):
            patience = max(0.01, 0.9 * (deadline - loop.time()))
            if (state := await self.dialect.engine_state(patience)) == "paused":
                self._last_token = time.monotonic()
                return True
            # Loading weights keeps a paused engine from answering.
            is_loading = state == "silent" and (self.is_paused or self._commands > 0)
            is_at_work = state == "at work" or is_loading
            is_stuck = time.monotonic() - self._last_token > self._settings.busy_timeout
            if is_at_work and not is_stuck and not probe.done():
                return state == "silent"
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
        prompt = self._model_format.encode_raw("ping", add_bos=True)
        id = f"probe-{secrets.token_hex(8)}"
        if self._model_format.purpose != "generate":
            pooling = PoolingRequest(id, [PoolingInput(prompt, texts=("ping", "ping"))])
            await self.dialect.pool(pooling)
            return
        # Under --return-sampling-mask, vLLM refuses a request without `top_k`.
        request = EngineRequest(id, prompt, Sampling(max_tokens=1, top_k=1))
        async with self.dialect.stream(request) as steps:
            if not sum([len(step.token_ids) async for step in steps]):
                raise Unavailable("The replica answers, but yields no tokens.")


def _cannot_be_one(kind: str) -> str:
    return (
        f"The upstream is {kind}, which cannot be a replica. --upstream takes vLLM and SGLang, "
        "which stream exact token ids."
    )
