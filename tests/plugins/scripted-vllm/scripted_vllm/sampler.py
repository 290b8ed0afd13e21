"""vLLM's GPU sampler is written in Triton. These are its steps, in its order, for the CPU."""

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from vllm.sampling_params import SamplingParams


def apply_bitmask(logits: torch.Tensor, bitmask: np.ndarray) -> torch.Tensor:
    allowed = np.unpackbits(bitmask.view(np.uint8), bitorder="little")[: len(logits)]
    return logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)


def sample(
    logits: torch.Tensor,
    params: SamplingParams,
    prompt: list[int],
    output: list[int],
    generator: torch.Generator,
) -> int:
    logits = logits.clone()
    if params.allowed_token_ids:
        kept = logits[params.allowed_token_ids]
        logits.fill_(-torch.inf)[params.allowed_token_ids] = kept
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        without_stops = logits.index_fill(0, torch.tensor([*params.all_stop_token_ids]), -torch.inf)
        if without_stops.isfinite().any():  # A finished grammar leaves nothing else.
            logits = without_stops

    seen, penalty = torch.tensor([*{*prompt, *output}]), params.repetition_penalty
    logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(logits))
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    for *start, last in params.bad_words_token_ids or ():
        if not start or output[-len(start) :] == start:
            logits[last] = -torch.inf
    if params.temperature == 0:
        return int(logits.argmax())

    scores = MinPLogitsWarper(params.min_p)(None, logits[None] / params.temperature)
    if params.top_k > 0:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    scores = TopPLogitsWarper(params.top_p)(None, scores)
    return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))


def score(logits: torch.Tensor, tokens: list[int], count: int) -> tuple[torch.Tensor, ...]:
    """For each row: its token and the likeliest ones, their logprobs, and the token's rank."""
    logprobs, own = logits.log_softmax(-1), torch.tensor(tokens, dtype=torch.long)[:, None]
    ids = torch.cat([own, logprobs.topk(count).indices], dim=1)
    ranks = (logprobs >= logprobs.gather(1, own)).sum(-1)
    return ids.int(), logprobs.gather(1, ids), ranks.int()
