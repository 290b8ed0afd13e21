"""A network's weights: laid out for a CPU, and replaced by a checkpoint's."""

import copy
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from tokenway.core.errors import InvalidRequest

_MOST_REORDERED = 3 * 2**30
"""Bytes. The reordered weights are a second copy, for which a larger model may have no room."""
_UNTRIED_TORCH = (2, 15)
"""The operators for reordered weights are private. They double the speed of a decoding step."""


class Weights:
    def __init__(self, network: Any) -> None:
        """It has to be made before an adapter renames the network's modules."""
        self._network = network
        self._config = copy.deepcopy(network.config)
        self._tensors: dict[str, Any] = network.state_dict(keep_vars=True)
        self._linears = [module for module in network.modules() if type(module) is torch.nn.Linear]
        self._reorder()

    def _reorder(self) -> None:
        """Left to itself, torch lays a matrix out for its kernel anew in every product."""
        if sum(linear.weight.nbytes for linear in self._linears) > _MOST_REORDERED:
            return
        for linear in self._linears:
            if _can_reorder(linear.weight):
                weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 8)
                linear.forward = partial(_reordered_product, weight, linear.bias)

    def load(self, path: str) -> None:
        """Changes nothing unless the whole checkpoint fits."""
        found = self._read(path).state_dict()
        first_names: dict[int, str] = {}
        for name, tensor in self._tensors.items():
            first = first_names.setdefault(id(tensor), name)
            if first != name and not torch.equal(found[first], found[name]):
                raise _unfit(path, f"{name} differs from {first}, and the model has one for both")
        # Copies, since what was read still maps a file that a trainer may write again.
        copies = {
            name: found[name].to(self._tensors[name].device, copy=True)
            for name in first_names.values()
        }
        for name, tensor in copies.items():
            self._tensors[name].data = tensor
        self._reorder()

    def _read(self, path: str) -> Any:
        """As a second network, since transformers renames and fuses tensors while it loads."""
        try:
            _check_folder(Path(path))
            network, report = type(self._network).from_pretrained(
                path,
                config=copy.deepcopy(self._config),
                dtype=self._network.dtype,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,  # They are in the report instead.
                output_loading_info=True,
            )
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise InvalidRequest(f"Cannot read the checkpoint {path!r}: {error}", "path") from None
        if mismatched := report["mismatched_keys"]:
            name, theirs, ours = min(mismatched)
            raise _unfit(path, f"{name} has the shape {[*theirs]}, and the model's has {[*ours]}")
        if missing := report["missing_keys"]:
            raise _unfit(path, f"it lacks {_some_of(missing)}")
        if unknown := report["unexpected_keys"]:
            raise _unfit(path, f"the model has no place for {_some_of(unknown)}")
        return network


def _can_reorder(weight: Any) -> bool:
    if weight.device.type != "cpu" or torch.__version__ >= _UNTRIED_TORCH:
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    dtypes = {"AVX2": [torch.float32], "AVX512": [torch.float32, torch.bfloat16]}
    return weight.dtype in dtypes.get(torch.backends.cpu.get_cpu_capability(), [])


def _reordered_product(weight: Any, bias: Any, inputs: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise ValueError("there is no such folder on the server.")
    if (folder / "adapter_config.json").exists():
        raise ValueError("it is an adapter. Load it as one, or merge it into its model.")
    if not any(folder.glob("model.safetensors*")):
        raise ValueError("it has neither model.safetensors nor model.safetensors.index.json.")


def _some_of(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


def _unfit(path: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The checkpoint {path!r} does not fit this model: {reason}.", "path")
