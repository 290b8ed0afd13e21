"""What engines tell of the weights that sampled one output, and of its logprobs."""

from tokenway.core.conversation import Json
from tokenway.engines.base import Step, WeightSpan


class Policy:
    """An engine names its versions with a request's last token. Of one that ends sooner, as at a
    stop string or a failover, they stay unknown."""

    def __init__(self) -> None:
        self._spans: list[WeightSpan] = []
        self._modes: set[str | None] = set()
        self._start = 0
        self._has_mode = False

    @property
    def logprobs_mode(self) -> str | None:
        """None unless it is known, and the same for all tokens."""
        return next(iter(self._modes)) if len(self._modes) == 1 else None

    def begin_request(self, length: int) -> None:
        """`length` is that of the output so far."""
        self.end_request(length)
        self._start, self._has_mode = length, False

    def end_request(self, length: int) -> None:
        """The engine may have made more tokens than were taken."""
        self._spans = self._up_to(length)

    def note(self, step: Step) -> None:
        if step.logprobs and not self._has_mode:
            self._modes.add(step.logprobs_mode)
            self._has_mode = True
        if step.weight_versions:
            self._spans = self._up_to(self._start)
        for version, start, end in step.weight_versions or ():
            self._spans.append(WeightSpan(version, self._start + start, self._start + end))

    def weight_versions(self, length: int) -> list[Json]:
        """Spans that cover so many tokens. The version is None where it is unknown."""
        spans: list[Json] = []

        def extend(version: str | None, end: int) -> None:
            if end <= (start := spans[-1]["end"] if spans else 0):
                return
            if spans and spans[-1]["version"] == version:
                start = spans.pop()["start"]
            spans.append({"version": version, "start": start, "end": end})

        for version, start, end in self._up_to(length):
            extend(None, start)
            extend(version, end)
        extend(None, length)
        return spans

    def _up_to(self, length: int) -> list[WeightSpan]:
        return [s._replace(end=min(s.end, length)) for s in self._spans if s.start < length]
