"""What a network remembers of a sequence, and the attention that lets sequences share a pass.

Batched sequences are laid end to end in one row, without padding. Every part of such a network but
attention treats each token alone, so only attention has to take the row apart.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

BATCHED_ATTENTION = "tokenway_batched"


class State(ABC):
    length = 0
    """The tokens that have been through the network."""
    size = 0
    """In bytes."""
    can_rewind = True
    """Whether the state after fewer tokens can be had from it. A recurrent one has lost that."""

    @abstractmethod
    def fork(self, length: int) -> "State":
        """The state after the first `length` tokens, which can go on without changing this one."""


class OwnPassState(State):
    """transformers' own cache, of any kind, for a sequence that has each pass to itself."""

    def __init__(self) -> None:
        self.cache: Any = None
        self.rope_deltas: Any = None
        """How far images have shifted the positions, where those have three dimensions."""

    def fork(self, length: int) -> "OwnPassState":
        fork = copy.deepcopy(self)
        if length < self.length:
            fork.cache.crop(length - self.length)
            fork.length = length
        return fork


class BatchedState(State):
    """Each layer's keys and values, with room to spare, so that a token copies no history."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Any, Any]] = {}

    def fork(self, length: int) -> "BatchedState":
        # These views have no room, so the fork copies them before it writes.
        fork = BatchedState()
        fork._layers = {
            layer: (keys[:, :, :length], values[:, :, :length])
            for layer, (keys, values) in self._layers.items()
        }
        fork.length, fork.size = length, bytes_in(fork._layers)
        return fork

    def extended(self, layer: int, keys: Any, values: Any, first: int) -> tuple[Any, Any]:
        """Writes behind `length`, and returns all from the token `first` on.

        `length` stays, so a pass that fails half way has changed nothing.
        """
        start, end = self.length, self.length + keys.shape[2]
        stored = self._layers.get(layer) or (keys[:, :, :0], values[:, :, :0])
        if stored[0].shape[2] < end:
            self.size -= bytes_in(stored)
            room = end + max(32, end // 8)
            stored = (_resized(stored[0], start, room), _resized(stored[1], start, room))
            self._layers[layer] = stored
            self.size += bytes_in(stored)
        stored[0][:, :, start:end] = keys
        stored[1][:, :, start:end] = values
        return stored[0][:, :, first:end], stored[1][:, :, first:end]


def _resized(tensor: Any, used: int, room: int) -> Any:
    resized = tensor.new_empty(*tensor.shape[:2], room, tensor.shape[3])
    resized[:, :, :used] = tensor[:, :, :used]
    return resized


def bytes_in(value: Any) -> int:
    """Of the tensors that it holds. Each kind of cache has its own attributes for them."""
    if isinstance(value, torch.Tensor):
        return int(value.nbytes)
    if isinstance(value, dict):
        return sum(map(bytes_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(bytes_in, value))
    return bytes_in(vars(value)) if hasattr(value, "get_seq_length") else 0


class Batch(NamedTuple):
    states: Sequence[BatchedState]
    counts: Sequence[int]
    """How many of the row's tokens belong to each."""
    windows: Sequence[int | None]
    """For each layer, how many tokens a token sees, itself included."""


def _attend_in_batch(
    module: Any,
    queries: Any,
    keys: Any,
    values: Any,
    attention_mask: None,
    *,
    tokenway_batch: Batch,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Any, None]:
    """Tensors come as (1, heads, tokens, size), and leave as (1, tokens, heads, size)."""
    states, counts, windows = tokenway_batch
    layer, results = module.layer_idx, []
    window = windows[layer]
    parts = (tensor.split_with_sizes(counts, 2) for tensor in (queries, keys, values))
    for state, query, new_keys, new_values in zip(states, *parts, strict=True):
        first = max(0, state.length + 1 - window) if window else 0
        seen_keys, seen_values = state.extended(layer, new_keys, new_values, first)
        results.append(_attend(query, seen_keys, seen_values, window, scaling))
    return torch.cat(results, 2).transpose(1, 2).contiguous(), None


def _attend(query: Any, keys: Any, values: Any, window: int | None, scale: float | None) -> Any:
    """The queries are those of the last tokens."""
    _, heads, count, size = query.shape
    if count == 1:  # Heads that share their keys go as rows of one product, which reads them once.
        grouped = query.reshape(1, keys.shape[1], -1, size)
        result = scaled_dot_product_attention(grouped, keys, values, scale=scale)
        return result.reshape(1, heads, 1, -1)
    earlier = keys.shape[2] - count
    if not (earlier or window):  # Without a mask, the kernel skips what no token sees.
        return scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    mask = torch.ones(count, earlier + count, dtype=torch.bool, device=query.device).tril(earlier)
    if window:
        mask = mask.triu(earlier + 1 - window)
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)


AttentionInterface.register(BATCHED_ATTENTION, _attend_in_batch)
