"""Picks the next token from logits, with vLLM's meaning for every sampling value."""

from collections.abc import Sequence
from typing import Any

import torch

from tokenway.core.errors import GenerationFailed
from tokenway.core.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.engines.transformers.escapes import Matcher


def score(logits: Any, token_ids: Sequence[int], count: int) -> list[Logprob]:
    """The logprobs of one token per row, before any penalty or temperature."""
    rows = logits.float().log_softmax(-1).clamp(min=LOWEST_LOGPROB)
    values, ids = (column.tolist() for column in rows.topk(count))
    return [
        Logprob(
            token,
            row[token].item(),
            tuple(zip(top_ids, top_values, strict=True)),
            int((row >= row[token]).sum()),
        )
        for token, row, top_ids, top_values in zip(token_ids, rows, ids, values, strict=True)
    ]


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        size: int,
        matcher: Matcher | None,
        banned: Sequence[Sequence[int]] = (),
    ) -> None:
        """`banned` are the sequences whose last token may not follow the rest."""
        self._sampling = sampling
        self._matcher = matcher
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)
        self._seen = torch.zeros(size, dtype=torch.bool)
        self._seen[list(prompt)] = True
        self._counts = torch.zeros(size)
        self._banned = banned
        self._output: list[int] = []
        self.generated = 0

    def pick(self, logits: Any) -> int:
        logits = self._adjust(logits.to("cpu", torch.float32, copy=True))
        if not logits.isfinite().any():
            raise GenerationFailed("The grammar and `bad_words` together leave no token.")
        token = int(logits.argmax()) if self._sampling.temperature < 1e-5 else self._draw(logits)
        if self._matcher and not self._matcher.accept(token):
            raise GenerationFailed("The grammar could not be followed.")
        self._seen[token] = True
        self._counts[token] += 1
        self._output.append(token)
        self.generated += 1
        return token

    def _adjust(self, logits: Any) -> Any:
        sampling = self._sampling
        for token, bias in (sampling.logit_bias or {}).items():
            logits[token] += bias
        if (penalty := sampling.repetition_penalty) != 1:
            penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(self._seen, penalised, logits).nan_to_num()
        logits -= sampling.frequency_penalty * self._counts
        logits -= sampling.presence_penalty * (self._counts > 0)
        if sampling.allowed_token_ids:
            ids = list(sampling.allowed_token_ids)
            kept = logits[ids]
            logits.fill_(-torch.inf)[ids] = kept
        for *start, last in self._banned:
            if not start or self._output[-len(start) :] == start:
                logits[last] = -torch.inf
        if self._matcher:
            allowed = torch.frombuffer(self._matcher.allowed(), dtype=torch.uint8)
            logits[allowed[: len(logits)] == 0] = -torch.inf
        if self.generated < sampling.min_tokens:
            without_stops = logits.clone()
            without_stops[list(sampling.stop_token_ids)] = -torch.inf
            if without_stops.isfinite().any():  # A finished grammar leaves nothing else.
                return without_stops
        return logits

    def _draw(self, logits: Any) -> int:
        sampling = self._sampling
        chances, ids = (
            ((logits - logits.max()) / sampling.temperature).softmax(-1).sort(descending=True)
        )
        chances[chances < sampling.min_p * chances[0]] = 0
        if sampling.top_k:
            chances[sampling.top_k :] = 0
        if sampling.top_p < 1:
            ahead = (chances.cumsum(0) - chances) / chances.sum()
            chances[1:][ahead[1:] >= sampling.top_p] = 0
        return int(ids[torch.multinomial(chances, 1, generator=self._random)])
