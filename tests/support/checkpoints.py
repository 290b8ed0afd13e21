"""Checkpoints for engines that have no weights."""

import shutil

import numpy as np
from safetensors.numpy import save_file

from tests.support import models

SHAPES = {"model.embed_tokens.weight": (8, 4), "model.norm.weight": (4,)}


def checkpoint(folder, shapes=SHAPES):
    folder.mkdir(exist_ok=True)
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def model_with_weights(family, folder):
    shutil.copytree(models.folder(family), folder)
    return checkpoint(folder)
