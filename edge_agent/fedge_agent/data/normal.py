"""The splits for anomaly detection, in which known anomalies are scored and never trained on."""

from pathlib import Path

import numpy as np

from fedge_agent.data.samples import Samples
from fedge_agent.data.split import kept, split
from fedge_core.job.data import NORMAL
from fedge_core.plan import MIN_SAMPLES


def around_normal(samples: Samples, share: float, span: int, folder: Path | None) -> tuple[Samples, Samples, Samples]:
    """Training, validation and all samples. Scores are summed by label, so fewer than ten of one are not scored."""
    anomalies = sum(int(np.count_nonzero(labels != NORMAL)) for _, labels in samples.chunks())
    normal = kept(folder, (samples, lambda _, labels: labels == NORMAL)) if anomalies else samples
    train, validation = split(normal, share, span, folder)
    if anomalies < MIN_SAMPLES:
        return train, validation, normal
    enough = len(validation) >= MIN_SAMPLES
    scored = (validation, lambda at, _: np.full(len(at), enough)), (samples, lambda _, labels: labels != NORMAL)
    return train, kept(folder, *scored), samples
