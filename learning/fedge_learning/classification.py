"""The classification task: its loss, how devices score a model, and what the exported model returns."""

import numpy as np
import torch
from torch import Tensor, nn

from fedge_core.plan import Split
from fedge_core.tensors import Tensors
from fedge_learning.network import LIMIT, MEAN, STD, Named, Network, normalize
from fedge_learning.routine import Routine, summed

LOSS, CONFUSION = "local/loss", "local/confusion"


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def losses(scores: Tensor, labels: Tensor) -> Tensor:
    """Each sample's cross-entropy."""
    return -(scores.log_softmax(1) * one_hot(labels, scores.shape[1])).sum(1)


def scoring(network: Network, over: Split) -> Routine:
    def score(tensors: Named) -> dict[str, Tensor]:
        scores, _ = network(tensors, tensors["batch/x"], train=False)
        labels, mask = tensors["batch/y"], tensors["batch/mask"]
        truth = one_hot(labels, network.classes) * mask[:, None]
        return {
            LOSS: (losses(scores, labels) * mask).sum(),
            CONFUSION: truth.T @ one_hot(scores.argmax(1), network.classes),
        }

    sums = {
        LOSS: torch.zeros((), dtype=torch.float64),
        CONFUSION: torch.zeros(network.classes, network.classes, dtype=torch.int64),
    }
    return summed("score", score, sums, over)


def metrics(totals: Tensors) -> dict[str, float]:
    """From summed scores; empty if there are none. Macro F1 is over the classes that occur or are predicted."""
    if CONFUSION not in totals or not (samples := totals[CONFUSION].sum()):
        return {}
    confusion = totals[CONFUSION]
    hits, cases = np.diag(confusion), confusion.sum(0) + confusion.sum(1)
    return {
        "accuracy": float(hits.sum() / samples),
        "macro_f1": float(np.mean(2 * hits[cases > 0] / cases[cases > 0])),
        "majority": float(confusion.sum(1).max() / samples),  # the accuracy of always answering the commonest class
        "loss": float(totals[LOSS] / samples),
    }


class Classifier(nn.Module):
    """What is exported: raw samples in, probabilities out."""

    mean: Tensor
    std: Tensor
    limit: Tensor

    def __init__(self, network: Network, tensors: Named) -> None:
        super().__init__()
        self.module = network.with_values(tensors)
        self.register_buffer("mean", tensors[MEAN])
        self.register_buffer("std", tensors[STD])
        self.register_buffer("limit", tensors[LIMIT])

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.module(normalize(x, self.mean, self.std, self.limit))
        return scores.softmax(1)
