"""What one choice has generated so far, for replay and for recording."""

import time
from array import array
from collections.abc import Sequence
from copy import copy

import orjson

from tokenway.core.errors import GenerationFailed
from tokenway.core.events import Answer, Event, fold
from tokenway.core.sampling import LOWEST_LOGPROB
from tokenway.pipeline.choice import Choice, Delta
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.replay import Replay
from tokenway.pipeline.samples import Memory, Sample
from tokenway.tokens.encoder import Ids, to_ids


class Transcript:
    def __init__(
        self, choice: Choice, prompt: Prompt, replay: Replay, *, shows_logprobs: bool
    ) -> None:
        """`shows_logprobs` is whether the client asked for them."""
        self.choice = choice
        self.index = choice.index
        self.prompt = prompt
        self.rejected: list[Transcript] = []
        """The earlier outputs of this choice, which did not fit their schema."""
        self._replay = replay
        self._shows_logprobs = shows_logprobs
        choice.on_delta = self._add
        self._begin()

    def _begin(self) -> None:
        self.ids = to_ids()
        self.logprobs = array("d")
        self.alternatives = bytearray()
        """A line of JSON for each token. It is empty if none were asked for."""
        self.sampling_masks: list[Ids] | None = None
        """One for each token, from an engine that tells them. An empty one is unknown."""
        self.first_token_at: float | None = None
        self.answer = Answer()
        self.sample: Sample | None = None
        """Once the choice has finished, if it can be replayed."""
        self.invalid: str | None = None
        """Why the output does not fit its schema, if it does not."""
        self._events: list[Event] = []

    def start_over(self) -> None:
        """Call it before the generation starts over."""
        earlier = copy(self)
        earlier.choice, earlier.rejected = copy(self.choice), []
        self.rejected += [earlier] * (self.invalid is not None)
        self._begin()

    def _add(self, delta: Delta) -> None:
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
        if (count := self.choice.sampling.logprobs) is not None:
            if len(delta.logprobs) != len(delta.token_ids):
                raise GenerationFailed("The engine did not give a logprob for every token.")
            for entry in delta.logprobs:
                self.logprobs.append(max(LOWEST_LOGPROB, entry.logprob))
                if count:
                    self.alternatives += orjson.dumps(entry.top) + b"\n"
            if not self._shows_logprobs:
                delta.logprobs = []
        if delta.sampling_masks is not None:
            if self.sampling_masks is None:
                self.sampling_masks = [to_ids() for _ in self.ids]
            self.sampling_masks += map(to_ids, delta.sampling_masks)
        self.ids.extend(delta.token_ids)
        self._events += delta.events
        if delta.finish:
            self._finish(is_cut_off=delta.finish.reason == "length", matched=delta.finish.matched)

    def _finish(self, *, is_cut_off: bool, matched: str | int | None) -> None:
        self.answer = answer = fold(self._events)
        self._events.clear()
        reader, origin = self.choice.reader, self.prompt.origin
        # In these cases the ids hold more than the client got, or stop in the middle of markup.
        is_ragged = is_cut_off and (answer.tool_calls or not answer.content)
        is_exact = not (reader.out.closed or matched is not None or is_ragged)
        if origin and is_exact and not reader.parser.start.prefill:
            self.sample = self._replay.sample(
                origin, self.prompt.ids, self.ids, answer, reader.has_thought
            )


class Recorder:
    """What a request replays from, and where its choices go. This plain one keeps nothing."""

    memory: Memory | None = None
    """None if no turn is to be replayed."""
    session_id: str | None = None
    """None outside a session."""
    held_bytes = 0
    """How much of the request it keeps in memory while the engine works."""

    async def record(self, finished: Sequence[Transcript]) -> None:
        """Await it before the client learns that these choices are over."""

    def note_delivered(self, finished: Sequence[Transcript]) -> None:
        """Their ends have been sent to a client that was still there."""

    def record_aborted(self, transcripts: Sequence[Transcript]) -> None:
        """In the background, for those that were not delivered, recorded or not."""
