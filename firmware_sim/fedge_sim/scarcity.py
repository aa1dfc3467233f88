"""`simulation.labels`: a device whose owner has labelled only a little.

A person labels a stretch of each class, and not windows here and there. Those would each show another moment, and
between them cover twice the rows or more.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedge_agent.data.samples import Dataset, Flags, Samples, Targets
from fedge_agent.data.unlabelled import has_label
from fedge_agent.origins import Source
from fedge_core.job import Data, Job
from fedge_core.tensors import generator

STRETCHES = 5  # of a regression's samples


@dataclass(frozen=True)
class Scarce:
    """Only training samples lose their labels, so scores are as exact as with all of them."""

    source: Source
    share: float
    seed: int
    device: str

    def dataset(self, spec: Data, validation: float) -> Dataset:
        data = self.source.dataset(spec, validation)
        train, labels = data.train, np.array(data.train.labels[:])
        kept = stretches(labels, self.share, generator("labels", self.seed, self.device))
        if spec.blank is None:
            return replace(data, train=train.where(kept))
        labels[~kept] = spec.blank
        return replace(data, train=Samples(train.parts, train.positions, labels, train.annotations))


def scarce(source: Source, job: Job, device: str) -> Source:
    return Scarce(source, share, job.seed, device) if (share := job.simulation.labels) < 1 else source


def stretches(labels: Targets, share: float, random: np.random.Generator) -> Flags:
    """`share` of the labelled samples: consecutive ones of each class, from a random place."""
    known = np.flatnonzero(has_label(labels))
    if labels.dtype.kind == "f":
        groups = np.array_split(known, STRETCHES)
    else:
        groups = [known[labels[known] == label] for label in np.unique(labels[known])]
    # Rounding the running total keeps the share, however small the classes.
    ends = (np.cumsum([0, *map(len, groups)]) * share + random.random()).astype(int)
    kept = np.zeros(len(labels), bool)
    for group, count in zip(groups, np.diff(ends).tolist(), strict=True):
        first = random.integers(len(group) - count + 1)
        kept[group[first : first + count]] = True
    return kept
