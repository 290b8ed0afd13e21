"""The worker that runs the model's real forward pass, with transformers on the CPU.

Each request has a KV cache of its own, so what vLLM counts as a prefix-cache hit is computed again.
"""

import os
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from scripted_vllm import WEIGHTS_ENV
from scripted_vllm.base_worker import BaseWorker, check_as_the_gpu_sampler_does
from scripted_vllm.sampler import apply_bitmask, sample, score


@dataclass(slots=True)
class _Request:
    params: SamplingParams
    prompt: list[int]
    generator: torch.Generator
    output: list[int] = field(default_factory=list)
    prefill_left: int = 0
    cache: Any = None


class WeightsWorker(BaseWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._requests: dict[str, _Request] = {}
        self._network = AutoModelForCausalLM.from_pretrained(
            self.model_config.model, dtype=os.environ[WEIGHTS_ENV]
        )

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        """Returning None makes vLLM call `sample_tokens`, with the grammars' masks."""
        for req_id in scheduler_output.finished_req_ids:
            self._requests.pop(req_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            self._admit(new)
        self._logits: dict[str, torch.Tensor | None] = {}
        for req_id, count in scheduler_output.num_scheduled_tokens.items():
            request = self._requests[req_id]
            request.prefill_left -= count
            self._logits[req_id] = None if request.prefill_left > 0 else self._forward(request)
        return None if self._logits else ModelRunnerOutput([], [], None, {})

    @torch.no_grad()
    def _replace_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        """In place and one by one, as vLLM does. Only a preempted request loses its cache."""
        own = self._network.state_dict()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)

    def _admit(self, new: NewRequestData) -> None:
        if new.req_id not in self._requests:  # A preempted request is admitted again.
            params, generator = new.sampling_params, torch.Generator()
            check_as_the_gpu_sampler_does(params)
            generator.manual_seed(generator.seed() if params.seed is None else params.seed)
            prompt = [int(id) for id in new.prefill_token_ids]
            self._requests[new.req_id] = _Request(params, prompt, generator)
        left = len(new.prefill_token_ids) - new.num_computed_tokens
        self._requests[new.req_id].prefill_left, self._requests[new.req_id].cache = left, None

    def _forward(self, request: _Request) -> torch.Tensor:
        ids = request.prompt + request.output if request.cache is None else request.output[-1:]
        rows = 1 if request.params.prompt_logprobs is None else len(ids)
        result = self._network(
            torch.tensor([ids]), cache=request.cache, use_cache=True, logits_to_keep=rows
        )
        request.cache = result.cache
        return result.logits[0].float()

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        masks = {}
        if grammar_output:
            constrained = grammar_output.structured_output_request_ids
            masks = dict(zip(constrained, grammar_output.grammar_bitmask, strict=True))
        sampled, rows, widths, scored_prompts = [], [], [], {}
        for req_id, logits in self._logits.items():
            if logits is None:
                sampled.append([])
                continue
            request = self._requests[req_id]
            params = request.params
            if params.prompt_logprobs is not None and not request.output:
                scores = score(logits[:-1], request.prompt[1:], params.prompt_logprobs)
                scored_prompts[req_id] = LogprobsTensors(*scores)
            row = apply_bitmask(logits[-1], masks[req_id]) if req_id in masks else logits[-1]
            request.output.append(
                sample(row, params, request.prompt, request.output, request.generator)
            )
            sampled.append(request.output[-1:])
            rows.append(row)
            if params.logprobs is not None:
                widths.append(params.logprobs)
        logprobs = None
        if widths:
            scores = score(torch.stack(rows), [id for ids in sampled for id in ids], max(widths))
            offsets = list(accumulate(map(len, sampled), initial=0))
            logprobs = LogprobsLists(*(column.numpy() for column in scores), offsets)
        return ModelRunnerOutput(list(self._logits), sampled, logprobs, scored_prompts)
