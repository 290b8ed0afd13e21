"""The worker that answers the scheduler as a model runner would, with scripted tokens."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput, SamplingMaskLists

from scripted_vllm import SCRIPT_ENV
from scripted_vllm.base_worker import BaseWorker, check_as_the_gpu_sampler_does
from scripted_vllm.script import CRASH, ScriptFile


@dataclass(slots=True)
class _Request:
    tokens: Iterator[int]
    logprobs: int | None
    ids: list[int]
    """Its prompt, and its output so far."""
    prefill_left: int = 0
    prompt_logprobs: LogprobsTensors | None = None


class ScriptedWorker(BaseWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._requests: dict[str, _Request] = {}
        self._last_step = 0.0
        self._script = ScriptFile(Path(os.environ[SCRIPT_ENV]), cache(self._encode))
        eos = self.model_config.try_get_generation_config().get("eos_token_id") or 0
        self._fallback_eos: int = eos[0] if isinstance(eos, list) else eos

    def _encode(self, text: str) -> list[int]:
        tokenizer = cached_tokenizer_from_config(self.model_config)
        if tokenizer is None:  # --skip-tokenizer-init: emit some valid ids all the same.
            return list(text.encode())
        return tokenizer.encode(text, add_special_tokens=False)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        for req_id in scheduler_output.finished_req_ids:
            self._requests.pop(req_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            self._admit(new)

        scheduled = scheduler_output.num_scheduled_tokens
        per_step = self._script.tokens_per_step
        sampled: list[list[int]] = []
        widths: list[int] = []
        scored_prompts: dict[str, LogprobsTensors | None] = {}
        for req_id, count in scheduled.items():
            request = self._requests[req_id]
            request.prefill_left -= count
            tokens = [] if request.prefill_left > 0 else list(islice(request.tokens, per_step))
            if CRASH in tokens:
                raise RuntimeError("scripted crash")
            sampled.append(tokens)
            request.ids += tokens
            if tokens and request.prompt_logprobs:
                scored_prompts[req_id], request.prompt_logprobs = request.prompt_logprobs, None
            if request.logprobs is not None:
                widths.append(request.logprobs if request.logprobs >= 0 else self.vocab_size)
        if scheduled:
            self._pace()
        logprobs = _logprobs(sampled, max(widths), self.vocab_size) if widths else None
        output = ModelRunnerOutput(list(scheduled), sampled, logprobs, scored_prompts)
        if self.model_config.return_sampling_mask:
            output.sampling_masks = _masks(sampled)
        if wanted := getattr(scheduler_output, "aux_output_connector_metadata", None):
            output.aux_output_connector_output = {
                req_id: _experts(self._requests[req_id].ids, start)
                for req_id, start in wanted.requests.items()
            }
        return output

    def _admit(self, new: NewRequestData) -> None:
        if new.req_id not in self._requests:  # A preempted request keeps its place in the script.
            params = new.sampling_params
            check_as_the_gpu_sampler_does(params)
            self._script.refresh()
            self._script.hold_up_first_step()
            eos = self._fallback_eos if params.eos_token_id is None else params.eos_token_id
            prompt = list(new.prefill_token_ids)
            tokens = self._script.tokens(params.seed, eos, prompt)
            request = self._requests[new.req_id] = _Request(tokens, params.logprobs, prompt)
            if params.prompt_logprobs is not None:
                scores = _logprobs([prompt[1:]], params.prompt_logprobs, self.vocab_size)
                request.prompt_logprobs = LogprobsTensors(*map(torch.from_numpy, scores[:3]))
        left = len(new.prefill_token_ids) - new.num_computed_tokens
        self._requests[new.req_id].prefill_left = left

    def _pace(self) -> None:
        if (wait := self._last_step + self._script.step_seconds - time.monotonic()) > 0:
            time.sleep(wait)
        self._last_step = time.monotonic()


def _logprobs(sampled: list[list[int]], top: int, vocab_size: int) -> LogprobsLists:
    """Made-up but well-formed: the emitted token ranks first, the ids after it follow."""
    emitted = np.array([token for tokens in sampled for token in tokens], dtype=np.int32)
    offsets = np.array([0, *range(top)], dtype=np.int32)
    return LogprobsLists(
        (emitted[:, None] + offsets) % vocab_size,
        np.tile(-0.5 - offsets.astype(np.float32), (len(emitted), 1)),
        np.ones(len(emitted), dtype=np.int32),
        list(accumulate(map(len, sampled), initial=0)),
    )


def _masks(sampled: list[list[int]]) -> SamplingMaskLists:
    """Each is the emitted token and the id 0."""
    ids = np.array([(token, 0) for tokens in sampled for token in tokens], dtype=np.int32)
    counts = list(accumulate(map(len, sampled), initial=0))
    return SamplingMaskLists(ids.ravel(), np.arange(0, ids.size + 1, 2), counts)


def _experts(ids: list[int], start: int) -> Any:
    """One layer, whose two experts are the last bytes of the position and of its token."""
    from vllm.distributed.aux_output_connector.connector import AuxRequestOutput

    rows = [[(place % 256, ids[place] % 256)] for place in range(start, len(ids))]
    return AuxRequestOutput(start, np.array(rows, np.uint8).reshape(-1, 1, 2))
