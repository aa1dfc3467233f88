"""Histograms of anomaly scores. They add up over devices, and give quantiles and the area under the ROC curve."""

from math import log

import numpy as np
import torch
from torch import Tensor

from fedge_core.tensors import Array

BINS, LOWEST, HIGHEST = 512, 1 / 64, 1024.0  # evenly spaced in the logarithm; the outer two take all that is beyond
WIDTH = log(HIGHEST / LOWEST) / BINS


def binned(scores: Tensor) -> Tensor:
    """One-hot, from [batch, 1] to [batch, BINS]."""
    places = ((scores.clamp(LOWEST, HIGHEST) / LOWEST).log() / WIDTH).floor().clamp(0, BINS - 1)
    return (places == torch.arange(BINS, dtype=scores.dtype, device=scores.device)).float()


def quantile(counts: Tensor, share: float | Tensor) -> Tensor:
    """A bin's scores are taken to be spread evenly over it. With no scores it is `LOWEST`."""
    counts = counts.float()
    covered = (share * counts.sum() - (counts.cumsum(0) - counts)) / counts.clamp(min=1e-6)
    return LOWEST * (WIDTH * covered.clamp(0, 1).sum()).exp()


def auroc(normal: Array, anomalous: Array) -> float:
    """The chance that an anomaly scores higher than a normal sample. Two in one bin count half."""
    below = (np.cumsum(normal) - normal / 2) / normal.sum()
    return float(below @ anomalous / anomalous.sum())
