"""Samples with no label, which join the training split under `data.unlabelled`."""

from pathlib import Path

import numpy as np

from fedge_agent.data.normal import around_normal
from fedge_agent.data.samples import Flags, Integers, Samples, Targets
from fedge_agent.data.split import kept, split
from fedge_core.job import Data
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


def divided(samples: Samples, spec: Data, share: float, folder: Path | None = None) -> tuple[Samples, Samples, Samples]:
    """Training, validation and all labelled samples. The labelled ones are split as if there were no others."""
    span = spec.window or 1
    if spec.watches:
        return around_normal(samples, share, span, folder)
    if not spec.unlabelled:
        return *split(samples, share, span, folder), samples
    every = kept(folder, (samples, lambda _, labels: has_label(labels)))
    train, validation = split(every, share, span, folder)
    held = np.append(np.sort(validation.positions[:]), np.iinfo(np.int64).max)

    def free(positions: Integers, labels: Targets) -> Flags:
        """A regression's runs do not end where its targets do, so their windows can share rows."""
        clear: Flags = held[np.searchsorted(held, positions - span, side="right")] >= positions + span
        return clear & ~has_label(labels)

    return kept(folder, (train, lambda _, labels: has_label(labels)), (samples, free)), validation, every
