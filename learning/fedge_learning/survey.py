"""A run's first phase, on the device: sums that give each channel's mean and spread. `scales.py` is the other half.

One glitch, such as a 65535 among readings near 1, would swamp the spread and flatten everyone's data. So a device
goes over its data again, leaving out of its sums whatever lay absurdly far from its own mean. The model then
clips its input at the same distance, so such values, glitches or real, still stand out but cannot swamp it either.

A regression target is surveyed as one more channel, after the others.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.plan import MIN_SAMPLES, Stage
from fedge_learning.figures import BANDS, CATEGORIES, MOMENTS, PRESENT, RESOLUTION, SAMPLES, SURVEY, channel_count
from fedge_learning.front import Spectrogram, Table
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, summed

CENTRE, TIGHTNESS = SURVEY + "centre", SURVEY + "tightness"

OUTLIER = 30  # deviations; by Chebyshev's bound, at most one value in 900 is so far out
REPEATS = 2  # a large glitch can hide a smaller one


def no_bounds(data: Data) -> dict[str, Tensor]:
    return {name: torch.zeros(channel_count(data), dtype=torch.float64) for name in (CENTRE, TIGHTNESS)}


def device(network: Network, data: Data) -> Routine:
    front, task, inputs, channels = network.front, network.task, data.sample_shape[0], channel_count(data)
    shapes = {MOMENTS: (3, channels), PRESENT: (channels,), SAMPLES: (task.group_count,)}
    if isinstance(front, Table) and front.sizes:
        shapes[CATEGORIES] = (sum(front.sizes),)
    sums = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def survey(tensors: Named) -> dict[str, Tensor]:
        x, y, mask = tensors["batch/x"], tensors["batch/y"], tensors["batch/mask"][:, None].double()
        parts = [x.reshape(len(mask), inputs, -1), *([y[:, None, None]] if channels > inputs else [])]
        bounds = zip(tensors[CENTRE].split(inputs), tensors[TIGHTNESS].split(inputs), strict=True)
        terms = torch.cat([_terms(part, *bound) for part, bound in zip(parts, bounds, strict=True)], 2) * mask
        found = {MOMENTS: terms[:3].sum(1), PRESENT: terms[3].sum(0), SAMPLES: (task.groups(y).double() * mask).sum(0)}
        if isinstance(front, Table) and front.sizes:
            found[CATEGORIES] = (torch.cat(front.one_hot(x), 1).double() * mask).sum(0)
        return found

    def narrow(tensors: Named) -> dict[str, Tensor]:
        mean, std = _own_scale(tensors)
        return {name: torch.zeros_like(tensors[name]) for name in sums} | {CENTRE: mean, TIGHTNESS: 1 / (OUTLIER * std)}

    def withhold(tensors: Named) -> dict[str, Tensor]:
        """A column may have far fewer values than the device, and then its sums would give them away."""
        enough = (tensors[PRESENT] >= MIN_SAMPLES).double()
        return {MOMENTS: tensors[MOMENTS] * enough, PRESENT: tensors[PRESENT] * enough}

    once = summed("survey", survey, sums, "train")
    again = replace(once, stages=(Stage("narrow"), *once.stages) * REPEATS, uploads=())
    routine = once + again + Routine({"narrow": narrow, "withhold": withhold}, no_bounds(data), (Stage("withhold"),))
    return routine + _bands(front) if isinstance(front, Spectrogram) else routine


def _terms(raw: Tensor, centre: Tensor, tightness: Tensor) -> Tensor:
    """From [batch, channels, values], each sample's count, sum, squares and present: [4, batch, channels]."""
    present = ~raw.isnan()
    x = raw.masked_fill(~present, 0).double()
    kept = (present & ((x - centre[:, None]).abs() * tightness[:, None] <= 1)).double()
    x = kept * x
    return torch.stack([terms.sum(2) for terms in (kept, x, x * x, present.double())])


def _own_scale(tensors: Named) -> tuple[Tensor, Tensor]:
    count, total, squares = tensors[MOMENTS]
    mean = total / count.clamp(min=1)
    return mean, ((squares / count.clamp(min=1) - mean * mean).abs() + (RESOLUTION * mean) ** 2 + 1e-36).sqrt()


def _bands(front: Spectrogram) -> Routine:
    """The fleet's scale is not known yet. A device uses its own, and then undoes it, which is a shift of logarithms."""

    def bands(tensors: Named) -> dict[str, Tensor]:
        mean, std = (value[: front.raw[0], None] for value in _own_scale(tensors))
        scaled = (tensors["batch/x"] - mean.float()) / std.float()
        absent = front.absent(scaled) if front.optional else None
        found = front.log_mel(scaled if absent is None else scaled.masked_fill(absent, 0)).double()
        # A constant channel has no scale, and would drag the fleet's mean far down.
        alive = (std > 2 * RESOLUTION * mean.abs() + 2e-18).double()
        shift, alive = (value.expand(-1, front.log_mel.bands).reshape(-1, 1) for value in (2 * std.log(), alive))
        x, weight = found + shift, (tensors["batch/mask"][:, None, None].double() * alive).expand_as(found)
        if absent is not None:
            weight = weight * (~absent).double().expand(-1, -1, front.log_mel.bands).reshape(len(x), -1, 1)
        return {BANDS: torch.stack([terms.sum((0, 2)) for terms in (weight, weight * x, weight * x * x)])}

    return summed("bands", bands, {BANDS: torch.zeros(3, front.shape[0], dtype=torch.float64)}, "train")
