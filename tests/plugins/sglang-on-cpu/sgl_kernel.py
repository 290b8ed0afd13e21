"""Stands in for SGLang's compiled kernels, which it imports but does not call on a plain CPU."""

import sys
from types import SimpleNamespace

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for a CPU.")

    return missing


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


torch.ops.sgl_kernel = sys.modules[__name__]
# Its adapters and its record of experts pin memory, which needs a GPU's driver.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
