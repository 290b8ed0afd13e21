"""The worker for models that embed or rank. It runs their real forward pass, on the CPU."""

import torch
from transformers import AutoModel, AutoModelForSequenceClassification
from vllm.model_executor.layers.pooler.activations import get_act_fn
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from scripted_vllm.base_worker import BaseWorker

_POOLINGS = {"MEAN": lambda rows: rows.mean(0), "CLS": lambda rows: rows[0]}


class PoolingWorker(BaseWorker):
    @property
    def _ranks(self) -> bool:
        return self.model_config.architectures[0].endswith("ForSequenceClassification")

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("classify",) if self._ranks else ("embed",)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        kind = AutoModelForSequenceClassification if self._ranks else AutoModel
        self._network = kind.from_pretrained(self.model_config.model, dtype="float32")

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        """vLLM schedules the whole prompt of an encoder at once."""
        requests = scheduler_output.scheduled_new_reqs
        return ModelRunnerOutput(
            [new.req_id for new in requests], pooler_output=list(map(self._pool, requests))
        )

    def _pool(self, new: NewRequestData) -> torch.Tensor:
        ids, params = torch.tensor([list(new.prompt_token_ids)]), new.pooling_params
        types = torch.zeros_like(ids)
        start, end = (params.extra_kwargs or {}).get("compressed_token_type_ids", (0, 0))
        types[0, start:end] = 1
        result = self._network(input_ids=ids, token_type_ids=types)
        if self._ranks:
            scores = result.logits[0]
            return (
                get_act_fn(self.model_config.hf_config)(scores) if params.use_activation else scores
            )
        pooling = _POOLINGS[self.model_config.pooler_config.seq_pooling_type]
        vector = pooling(result.last_hidden_state[0])[: params.dimensions]
        return torch.nn.functional.normalize(vector, dim=0) if params.use_activation else vector
