"""Samples with no label, which join the training split under `data.unlabelled`."""

import numpy as np

from fedge_agent.data.samples import Flags, Integers, Samples, Targets
from fedge_core.job.data import UNLABELLED


def has_label(labels: Targets) -> Flags:
    found: Flags = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED
    return found


def labelled(samples: Samples) -> Integers:
    """The indices of those that have a label."""
    found, start = [np.zeros(0, np.int64)], 0
    for _, labels in samples.chunks():
        found.append(start + np.flatnonzero(has_label(labels)))
        start += len(labels)
    return np.concatenate(found)
