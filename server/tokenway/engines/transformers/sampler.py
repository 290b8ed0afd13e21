"""Picks the next token from logits, with vLLM's meaning for every sampling value."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from tokenway.core.errors import GenerationFailed
from tokenway.core.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.engines.transformers.lark import Matcher

_ROW = 256


def score(logits: Any, token_ids: Sequence[int], count: int) -> list[Logprob]:
    """The logprobs of one token per row."""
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
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        """`banned` are the sequences whose last token may not follow the rest."""
        self.sampling = sampling
        self.logprobs_mode = logprobs_mode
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
        self._processed: Any = None

    def pick(self, logits: Any) -> int:
        logits = self._adjust(logits.to("cpu", torch.float32, copy=True))
        if (best := logits.max()) == -torch.inf:
            raise GenerationFailed("The grammar and `bad_words` together leave no token.")
        if best.isnan():
            raise GenerationFailed("The model's logits are not numbers.")
        if self.sampling.temperature < 1e-5:
            token = int(logits.argmax())
        else:
            logits = self._cut_off((logits - best) / self.sampling.temperature)
            token = self._draw(logits.softmax(-1))
        if self._matcher and not self._matcher.accept(token):
            raise GenerationFailed("The grammar could not be followed.")
        self._seen[token] = True
        self._counts[token] += 1
        self._output.append(token)
        self._processed = logits
        return token

    def score_last(self, logits: Any, count: int) -> list[Logprob]:
        """The logprobs of the token that was picked from these logits."""
        scored = logits if self.logprobs_mode == "raw_logprobs" else self._processed
        return score(scored[None], self._output[-1:], count)

    def _adjust(self, logits: Any) -> Any:
        sampling = self.sampling
        for token, bias in (sampling.logit_bias or {}).items():
            logits[token] += bias
        if (penalty := sampling.repetition_penalty) != 1:
            penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(self._seen, penalised, logits).nan_to_num()
        if sampling.frequency_penalty or sampling.presence_penalty:
            logits -= sampling.frequency_penalty * self._counts
            logits -= sampling.presence_penalty * (self._counts > 0)
        if sampling.allowed_token_ids:
            logits = _only(logits, list(sampling.allowed_token_ids))
        for *start, last in self._banned:
            if not start or self._output[-len(start) :] == start:
                logits[last] = -torch.inf
        if self._matcher:
            allowed = torch.frombuffer(self._matcher.allowed(), dtype=torch.uint8)
            logits[allowed[: len(logits)] == 0] = -torch.inf
        if len(self._output) < sampling.min_tokens:
            without_stops = logits.clone()
            without_stops[list(sampling.stop_token_ids)] = -torch.inf
            if without_stops.isfinite().any():  # A finished grammar leaves nothing else.
                return without_stops
        return logits

    def _cut_off(self, logits: Any) -> Any:
        """Leaves the likely tokens. Sorting all would take longer than a batched pass does."""
        sampling = self.sampling
        if sampling.min_p:
            logits[logits < logits.max() + math.log(sampling.min_p)] = -torch.inf
        if 0 < sampling.top_k < len(logits):
            logits = _only(logits, logits.topk(sampling.top_k).indices)
        if sampling.top_p < 1:
            logits = _only(logits, _nucleus(logits.softmax(-1), sampling.top_p))
        return logits

    def _draw(self, chances: Any) -> int:
        """A row of the vocabulary and then a token in it, which takes few random numbers."""
        rows = pad(chances, (0, -len(chances) % _ROW)).view(-1, _ROW)
        row = int(torch.multinomial(rows.sum(1), 1, generator=self._random))
        return row * _ROW + int(torch.multinomial(rows[row], 1, generator=self._random))


def _only(logits: Any, ids: Any) -> Any:
    kept = torch.full_like(logits, -torch.inf)
    kept[ids] = logits[ids]
    return kept


def _nucleus(chances: Any, share: float) -> Any:
    """The ids of the fewest tokens that have this share between them."""
    # The tokens below this cannot make up the rest, so the nucleus is among the others.
    candidates = (chances >= (1 - share) / len(chances) / 2).nonzero()[:, 0]
    best, order = chances[candidates].sort(descending=True)
    count = int((best.cumsum(0) < share).sum()) + 1
    return candidates[order[:count]]
