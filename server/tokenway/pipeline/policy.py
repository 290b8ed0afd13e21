"""What engines tell of how one output was sampled: by which weights, and through which experts."""

import numpy as np

from tokenway.core.conversation import Json
from tokenway.core.sampling import Experts
from tokenway.engines.base import Step, WeightSpan


class Policy:
    """It joins the reports of the engine requests that made the output."""

    def __init__(self, experts_start: int = 0) -> None:
        self._spans: list[WeightSpan] = []
        self._modes: set[str | None] = set()
        self._start = 0
        self._has_mode = False
        self.experts_start = self.experts_end = experts_start
        """The positions, in prompt and output, whose experts are known."""
        self.expert_bytes = 0
        self._experts: list[Experts] | None = None

    @property
    def logprobs_mode(self) -> str | None:
        """None unless it is known, and the same for all tokens."""
        return next(iter(self._modes)) if len(self._modes) == 1 else None

    @property
    def tells_experts(self) -> bool:
        return self._experts is not None

    def begin_request(self, length: int) -> None:
        """`length` is that of the output so far."""
        self._start, self._has_mode = length, False

    def note(self, step: Step) -> None:
        if step.logprobs and not self._has_mode:
            self._modes.add(step.logprobs_mode)
            self._has_mode = True
        if step.weight_versions:
            self._spans = self._up_to(self._start) + [
                WeightSpan(version, self._start + start, self._start + end)
                for version, start, end in step.weight_versions
            ]
        if step.routed_experts is not None:
            self._experts = self._experts or []
            self._experts += step.routed_experts
            self.experts_end += sum(map(len, step.routed_experts))
            self.expert_bytes += sum(rows.nbytes for rows in step.routed_experts)

    def end_request(self, prompt_tokens: int, length: int) -> None:
        """The engine may have made more tokens than were taken."""
        self._spans = self._up_to(length)
        end = max(self.experts_start, prompt_tokens + length - 1)
        if self._experts and self.experts_end > end:
            self._experts = [np.concatenate(self._experts)[: end - self.experts_start]]
            self.experts_end = end

    def routed_experts(self) -> Experts | None:
        if self._experts and len(self._experts) > 1:
            self._experts = [np.concatenate(self._experts)]
        return self._experts[0] if self._experts else None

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
