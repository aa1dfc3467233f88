"""Symmetric matrices in half the numbers: each row from its diagonal on, wrapping around, need only go half way."""

import numpy as np
import torch
from torch import Tensor

from fedge_core.tensors import Array


def halved(matrices: Tensor) -> Tensor:
    """From [..., n, n] to [..., n, n // 2 + 1]. The first column is the diagonal."""
    *batch, size, _ = matrices.shape
    width = size // 2 + 1
    rows = torch.cat([matrices, matrices[..., :width]], -1).flatten(-2)
    return torch.cat([rows, rows[..., :size]], -1).reshape(*batch, size, -1)[..., :width]


def whole(halves: Array) -> Array:
    *batch, size, width = halves.shape
    rows = np.arange(size)[:, None]
    matrices, columns = np.empty((*batch, size, size)), (rows + np.arange(width)) % size
    matrices[..., rows, columns] = matrices[..., columns, rows] = halves
    return matrices
