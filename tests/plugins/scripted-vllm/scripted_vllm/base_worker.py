"""What both workers tell vLLM of a device that is not there."""

import time
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

KV_CACHE_TOKENS = 1 << 20  # Bookkeeping only; --num-gpu-blocks-override changes it.


def check_as_the_gpu_sampler_does(params: SamplingParams) -> None:
    """Runs vLLM's own code for admitting a request. If that raises, the engine dies."""
    if params.logit_bias or params.min_tokens or params.allowed_token_ids:
        from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState

        LogitBiasState.add_request(MagicMock(), 0, params)
    if params.bad_words_token_ids:
        from vllm.v1.worker.gpu.sample.bad_words import BadWordsState

        BadWordsState.add_request(MagicMock(), 0, params)


class BaseWorker(WorkerBase):
    def init_device(self) -> None:
        self._received: dict[str, float] = {}
        self._spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.half
        )

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {"layer": FullAttentionManager.layer_config(self._spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        tokens = max(KV_CACHE_TOKENS, 2 * self.model_config.max_model_len)
        return tokens // self._spec.block_size * self._spec.page_size_bytes

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """There is no cache to allocate."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Checks the adapter's configuration as the GPU worker does."""
        adapter = PEFTHelper.from_local_dir(lora_request.lora_path, None)
        adapter.validate_legal(self.lora_config)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return True

    def probe_forward(self) -> str | None:
        return None

    def reload_weights(self, weights_path: str) -> None:
        """There are no weights to replace, but the files are read."""
        if not (files := sorted(Path(weights_path).glob("*.safetensors"))):
            raise RuntimeError(f"Cannot find any model weights with `{weights_path}`")
        for file in files:
            self._replace_weights(load_file(file))

    def _replace_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        self._received |= {name: tensor.sum().item() for name, tensor in tensors.items()}

    def set_kv_cache_reclaimable(self, reclaimable: bool) -> None:
        """There is no cache to lend."""

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Joins the trainer with the rank that the NCCL engine would take, but over TCP."""
        from vllm.distributed.weight_transfer import nccl_common

        setup = nccl_common.NCCLWeightTransferInitInfo(**init_info)
        self._trainer = nccl_common.worker_init_metadata_group(setup, self.parallel_config)

    def start_weight_update(self) -> None:
        """There is nothing to prepare."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        names = update_info["names"]
        self._replace_weights({name: self._trainer.broadcast_obj(None, src=0) for name in names})

    def finish_weight_update(self) -> None:
        """There is nothing to process."""

    def wait(self, seconds: float) -> None:
        """For tests, through `collective_rpc`: as if for a slow disk."""
        time.sleep(seconds)

    def report_transfer(self) -> dict[str, Any]:
        """For tests, through `collective_rpc`."""
        return {"rank": self._trainer.rank, "sums": self._received}
