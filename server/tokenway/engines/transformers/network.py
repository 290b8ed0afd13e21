"""The weights, and a sequence's way through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BatchFeature,
)

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.engines.transformers.adapters import Adapters
from tokenway.engines.transformers.options import Options


@dataclass
class SequenceState:
    adapter: str | None
    cache: Any = None
    rope_deltas: Any = None
    """How far images have shifted the positions, where those have three dimensions."""


class Network:
    def __init__(self, settings: PipelineSettings, options: Options) -> None:
        source = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        config = AutoConfig.from_pretrained(settings.model, **source)
        self.sees: bool = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = AutoModelForImageTextToText if self.sees else AutoModelForCausalLM
        self._network = kind.from_pretrained(settings.model, dtype=options.dtype, **source)
        self._network.to(options.device)
        self.size: int = self._network.get_output_embeddings().weight.shape[0]
        self._adapters = Adapters(self._network, settings.lora_modules)
        # transformers keeps this in the network, where sequences that take turns would share it.
        self._shifting = [m for m in self._network.modules() if hasattr(m, "rope_deltas")]

    def forward(
        self, state: SequenceState, ids: Sequence[int], rows: int, images: Json | None = None
    ) -> Any:
        """The logits at the last `rows` places. `images` are the processor's tensors."""
        network = self._network
        self._adapters.switch_to(state.adapter)
        for module in self._shifting:
            module.rope_deltas = state.rope_deltas
        inputs = torch.tensor([list(ids)], device=network.device)
        more = BatchFeature(images).to(network.device, dtype=network.dtype) if images else {}
        result = network(inputs, cache=state.cache, use_cache=True, logits_to_keep=rows, **more)
        state.cache = result.cache
        state.rope_deltas = self._shifting[0].rope_deltas if self._shifting else None
        return result.logits[0]
