"""A run's first phase: the training devices' sums give each channel's mean and spread across the fleet."""

import numpy as np
import torch
from torch import Tensor

from fedge_core.learner import Proposal, Tally
from fedge_learning.classification import one_hot
from fedge_learning.network import MEAN, STD, Named, Network
from fedge_learning.routine import Routine, summed

SUM, SQUARES, CLASSES = "local/survey/sum", "local/survey/squares", "local/survey/classes"

RESOLUTION = 1e-6  # a spread below this share of a channel's mean is float32 rounding: the channel is constant


def device(network: Network) -> Routine:
    channels = network.shape[0]

    def survey(tensors: Named) -> dict[str, Tensor]:
        mask = tensors["batch/mask"][:, None]
        x = tensors["batch/x"].double().reshape(len(mask), channels, -1)
        return {
            SUM: (x.mean(2) * mask).sum(0),
            SQUARES: ((x * x).mean(2) * mask).sum(0),
            CLASSES: (one_hot(tensors["batch/y"], network.classes) * mask).sum(0),
        }

    sums = {name: torch.zeros(channels, dtype=torch.float64) for name in (SUM, SQUARES)}
    return summed("survey", survey, sums | {CLASSES: torch.zeros(network.classes, dtype=torch.int64)}, "train")


def server(tally: Tally) -> Proposal:
    samples, shape = tally.totals[CLASSES].sum(), tally.model[MEAN].shape
    mean = tally.totals[SUM] / samples
    std = np.sqrt(np.maximum(tally.totals[SQUARES] / samples - mean**2, 0))
    std[std <= RESOLUTION * np.abs(mean)] = 1
    return Proposal(values={MEAN: mean.reshape(shape), STD: std.reshape(shape)})
