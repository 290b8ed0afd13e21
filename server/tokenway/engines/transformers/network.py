"""The model's network, and the ways of sequences through it.

transformers' continuous batching is not used: it takes no images, adapters or recurrent layers,
and its prefix cache knows no salts.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BatchFeature,
    DynamicLayer,
)
from transformers.cache_utils import get_layer_types_and_kwargs

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.engines.transformers.adapters import Adapters
from tokenway.engines.transformers.options import Options
from tokenway.engines.transformers.states import (
    BATCHED_ATTENTION,
    Batch,
    BatchedState,
    OwnPassState,
    State,
    bytes_in,
)
from tokenway.engines.transformers.weights import Weights

logger = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """A sequence's next tokens."""

    state: State
    ids: Sequence[int]
    rows: int = 1
    """For how many of the last tokens the logits are wanted."""
    images: Json | None = None
    """The processor's tensors."""


class Network:
    def __init__(self, settings: PipelineSettings, options: Options) -> None:
        source = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        config = AutoConfig.from_pretrained(settings.model, **source)
        self.sees: bool = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = AutoModelForImageTextToText if self.sees else AutoModelForCausalLM
        self._network = kind.from_pretrained(settings.model, dtype=options.dtype, **source)
        self._network.to(options.device)
        self.size: int = self._network.get_output_embeddings().weight.shape[0]
        self.weights = Weights(self._network)
        self.adapters = Adapters(self._network, settings.lora_modules)
        # transformers keeps this in the network, where sequences that take turns would share it.
        self._shifting = [m for m in self._network.modules() if hasattr(m, "rope_deltas")]

        self._text_config = self._network.config.get_text_config(decoder=True)
        self._own_attention = self._text_config._attn_implementation
        self._windows = self._attention_windows()
        self.batches = bool(self._windows) and self._passes_probe(BatchedState)
        self.resumes = self.batches or self._passes_probe(OwnPassState)
        """Whether a state can go on with several tokens at once. Mamba's forgets its past."""
        self.rewinds = self.batches or self._own_states_rewind()
        if not self.batches:
            lacks = "batching" if self.resumes else "batching and without a prefix cache"
            logger.info("This kind of model runs without %s", lacks)

    def new_state(self, has_images: bool) -> State:
        return BatchedState() if self.batches and not has_images else OwnPassState()

    def forward(self, chunks: Sequence[Chunk], adapter: str | None = None) -> Sequence[Any]:
        """Each chunk's logits. Only chunks with a `BatchedState` may come together."""
        self.adapters.switch_to(adapter)
        if isinstance(chunks[0].state, BatchedState):
            logits = self._forward_batch(chunks)
        else:
            logits = [self._forward_alone(*chunks)]
        for chunk in chunks:
            chunk.state.length += len(chunk.ids)
        return logits

    def _forward_batch(self, chunks: Sequence[Chunk]) -> list[Any]:
        self._use_attention(BATCHED_ATTENTION)
        counts = [len(chunk.ids) for chunk in chunks]
        ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chunk, end in zip(chunks, accumulate(counts), strict=True):
            ids += chunk.ids
            positions += range(chunk.state.length, chunk.state.length + len(chunk.ids))
            wanted += range(end - chunk.rows, end)
        states = [cast(BatchedState, chunk.state) for chunk in chunks]
        result = self._network(
            self._tensor([ids]),
            position_ids=self._tensor([positions]),
            use_cache=False,
            logits_to_keep=self._tensor(wanted),
            tokenway_batch=Batch(states, counts, self._windows),
        )
        return list(result.logits[0].split([chunk.rows for chunk in chunks]))

    def _forward_alone(self, chunk: Chunk) -> Any:
        self._use_attention(self._own_attention)
        network, state = self._network, cast(OwnPassState, chunk.state)
        for module in self._shifting:
            module.rope_deltas = state.rope_deltas
        inputs = self._tensor([list(chunk.ids)])
        images = chunk.images
        more = BatchFeature(images).to(network.device, dtype=network.dtype) if images else {}
        rows = chunk.rows
        result = network(inputs, cache=state.cache, use_cache=True, logits_to_keep=rows, **more)
        state.cache, state.size = result.cache, bytes_in(result.cache)
        layers = getattr(result.cache, "layers", [None])
        state.can_rewind = all(type(layer) is DynamicLayer for layer in layers)
        state.rope_deltas = self._shifting[0].rope_deltas if self._shifting else None
        return result.logits[0, -rows:]

    def _tensor(self, values: Any) -> Any:
        return torch.tensor(values, device=self._network.device)

    def _use_attention(self, name: str) -> None:
        if self._text_config._attn_implementation != name:
            is_nested = self._text_config is not self._network.config
            self._network.set_attn_implementation({"text_config": name} if is_nested else name)

    def _attention_windows(self) -> list[int | None]:
        """One for each layer, or none unless they all have the attention that `Batch` computes."""
        if self._own_attention != "sdpa" or not self._network.is_backend_compatible():
            return []
        kinds, arguments = get_layer_types_and_kwargs(self._text_config)
        if set(kinds) - {"full_attention", "sliding_attention"}:
            return []
        return [layer.get("sliding_window") for layer in arguments]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _own_states_rewind(self) -> bool:
        self.forward([Chunk(state := OwnPassState(), [0])])
        return state.can_rewind

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _passes_probe(self, kind: type[State]) -> bool:
        """Whether a sequence that goes on from a fork, in company, gets a plain pass's logits.

        A configuration does not show every way in which a model's code can mix its tokens.
        """
        rope = str(getattr(self._text_config, "rope_parameters", None))
        if "'dynamic'" in rope or "'longrope'" in rope:  # They depend on a pass's longest sequence.
            return False
        ids = [self.size * place // 20 for place in range(1, 10)]
        (expected,) = self.forward([Chunk(OwnPassState(), ids, rows=3)])
        state = kind()
        company = [Chunk(kind(), ids[::-1])] if kind is BatchedState else []
        try:
            self.forward([Chunk(state, ids[:-3])])
            *_, found = self.forward([*company, Chunk(state.fork(state.length), ids[-3:], rows=3)])
        except Exception:  # The model's own code, given what it was not written for.
            logger.debug("the probe failed", exc_info=True)
            return False
        expected, found = (logits.float().log_softmax(-1) for logits in (expected, found))
        tolerance = 0.001 if self._network.dtype == torch.float32 else 0.08
        return bool((found - expected).abs().mean() <= tolerance * expected.std())
