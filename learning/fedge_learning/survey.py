"""A run's first phase: the training devices' sums give each channel's mean and spread across the fleet.

One glitch, such as a 65535 among readings near 1, would swamp the spread and flatten everyone's data. So a device
goes over its data again, leaving out of its sums whatever lay absurdly far from its own mean. The model then
clips its input at the same distance, so such values, glitches or real, still stand out but cannot swamp it either.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedge_core.job import Job
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import Stage
from fedge_learning.classification import one_hot
from fedge_learning.network import LIMIT, MEAN, STD, Named, Network
from fedge_learning.routine import Routine, summed

COUNT, SUM, SQUARES, CLASSES, CENTRE, TIGHTNESS = (
    f"local/survey/{name}" for name in ("count", "sum", "squares", "classes", "centre", "tightness")
)

OUTLIER = 30  # deviations; by Chebyshev's bound, at most one value in 900 is so far out
REPEATS = 2  # a large glitch can hide a smaller one
RESOLUTION = 1e-6  # a spread below this share of a channel's mean is float32 rounding: the channel is constant


def device(network: Network) -> Routine:
    channels = network.shape[0]
    sums = {name: torch.zeros(channels, dtype=torch.float64) for name in (COUNT, SUM, SQUARES)}
    sums[CLASSES] = torch.zeros(network.classes, dtype=torch.int64)

    def survey(tensors: Named) -> dict[str, Tensor]:
        mask = tensors["batch/mask"][:, None]
        x = tensors["batch/x"].double().reshape(len(mask), channels, -1)
        kept = ((x - tensors[CENTRE][:, None]).abs() * tensors[TIGHTNESS][:, None] <= 1) * mask[:, None].double()
        moments = {COUNT: kept, SUM: kept * x, SQUARES: kept * x * x}
        classes = one_hot(tensors["batch/y"], network.classes) * mask
        return {name: terms.sum((0, 2)) for name, terms in moments.items()} | {CLASSES: classes.sum(0)}

    def narrow(tensors: Named) -> dict[str, Tensor]:
        mean = tensors[SUM] / tensors[COUNT]
        variance = (tensors[SQUARES] / tensors[COUNT] - mean * mean).abs() + (RESOLUTION * mean) ** 2 + 1e-36
        fresh = {name: torch.zeros_like(tensors[name]) for name in sums}
        return fresh | {CENTRE: mean, TIGHTNESS: 1 / (OUTLIER * variance.sqrt())}

    once = summed("survey", survey, sums, "train")
    bounds = {name: torch.zeros(channels, dtype=torch.float64) for name in (CENTRE, TIGHTNESS)}
    again = replace(once, stages=(Stage("narrow"), *once.stages) * REPEATS, uploads=())
    return once + again + Routine({"narrow": narrow}, bounds)


def server(job: Job, tally: Tally) -> Proposal:
    count, shape = tally.totals[COUNT], tally.model[MEAN].shape
    mean = tally.totals[SUM] / count
    std = np.sqrt(np.maximum(tally.totals[SQUARES] / count - mean**2, 0))
    std[std <= RESOLUTION * np.abs(mean)] = 1

    samples = tally.totals[CLASSES]
    notes = [f'no training device has samples of "{name}"' for name in np.array(job.data.class_names)[samples == 0]]
    far = count < samples.sum() * np.prod(job.data.sample_shape[1:])
    if far.any() and job.data.channels and job.data.normalize:
        notes.append(
            f"a few values of {', '.join(np.array(job.data.channels)[far])} lie over {OUTLIER} deviations from their "
            "device's mean; they may be glitches, and the model sees them clipped"
        )
    values = {MEAN: mean.reshape(shape), STD: std.reshape(shape), LIMIT: np.array(OUTLIER)}
    return Proposal(values=values, notes=tuple(notes))
