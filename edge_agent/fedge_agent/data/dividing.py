"""Which samples train and which validate. Those with no label only train, and known anomalies are only scored."""

from pathlib import Path

import numpy as np

from fedge_agent.data.samples import Flags, Integers, Samples, Targets
from fedge_agent.data.split import kept, split
from fedge_agent.data.unlabelled import has_label
from fedge_core.job import Data
from fedge_core.job.data import NORMAL
from fedge_core.plan import MIN_SAMPLES

FEWEST_TO_SPARE = 4 * MIN_SAMPLES  # images with masks or boxes, of which a device seldom has many


def divided(samples: Samples, spec: Data, share: float, folder: Path | None = None) -> tuple[Samples, Samples, Samples]:
    """Training, validation and all labelled samples. The labelled ones are split as if there were no others."""
    span = spec.window or 1
    if spec.watches:
        return _around_normal(samples, share, span, folder)
    # So few would be neither scored nor learnt from.
    if samples.annotations and 0 < share * len(samples) < MIN_SAMPLES - 0.5:
        share = MIN_SAMPLES / len(samples) if len(samples) >= FEWEST_TO_SPARE else 0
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


def _around_normal(samples: Samples, share: float, span: int, folder: Path | None) -> tuple[Samples, Samples, Samples]:
    """Training, validation and all samples. Scores are summed by label, so fewer than ten of one are not scored."""
    anomalies = sum(int(np.count_nonzero(labels != NORMAL)) for _, labels in samples.chunks())
    normal = kept(folder, (samples, lambda _, labels: labels == NORMAL)) if anomalies else samples
    train, validation = split(normal, share, span, folder)
    if anomalies < MIN_SAMPLES:
        return train, validation, normal
    enough = len(validation) >= MIN_SAMPLES
    scored = (validation, lambda at, _: np.full(len(at), enough)), (samples, lambda _, labels: labels != NORMAL)
    return train, kept(folder, *scored), samples
