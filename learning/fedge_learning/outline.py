"""A few figures that outline a device's data, by which `odd_units.py` compares it with the other devices.

They come with the survey and with every score, so that held-out and late devices are compared too. One pass is enough,
as a glitch barely moves them: sizes are geometric means over the samples, and levels are of clipped values.
"""

import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.learner import OUTLINE
from fedge_core.plan import MIN_SAMPLES
from fedge_learning.figures import LEVELS, SIZES, columns
from fedge_learning.front import LIMIT, MEAN, STD
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, once, summed
from fedge_learning.survey import CENTRE, TIGHTNESS, no_bounds
from fedge_learning.tasks.regression import TARGET_MEAN, TARGET_STD

MOMENTS, LOGARITHMS = OUTLINE + "moments", OUTLINE + "logarithms"

LARGEST = 1e12  # an outline must never be what makes a device's sums too large to add up


def device(network: Network, data: Data) -> Routine:
    if not (width := len(columns(data))):
        return Routine()
    task, inputs, signal = network.task, data.sample_shape[0], (data.window or 0) > 2
    # How much a signal moves depends on its class, so signals are compared class by class.
    groups = task.group_count if data.window else 1

    def outline(tensors: Named) -> dict[str, Tensor]:
        x, y, mask = tensors["batch/x"], tensors["batch/y"], tensors["batch/mask"][:, None]
        centre, reach = tensors[CENTRE].float()[:, None], (1 / tensors[TIGHTNESS].clamp(min=1e-30)).float()[:, None]

        def terms(raw: Tensor, own: slice, mean: str, std: str) -> Tensor:
            """[5, batch, columns]. A survey clips at the device's own bounds, and a score at the fleet's."""
            middle = tensors[mean].reshape(-1, 1)
            present = ~raw.isnan()
            raw = raw.masked_fill(~present, 0)
            near = _within(_within(raw, centre[own], reach[own]), middle, tensors[LIMIT] * tensors[std].reshape(-1, 1))
            parts = present.double(), (near * present).double(), raw.clamp(-LARGEST, LARGEST)
            count, near, raw = (part.reshape(len(mask), 1, -1) if data.kind == "arrays" else part for part in parts)
            size = _logarithm((raw * raw).mean(2)).double()
            return torch.cat([torch.stack([count.mean(2), near.mean(2), (near * near).mean(2)]), size])

        found = [terms(x.reshape(len(mask), inputs, -1), slice(inputs), MEAN, STD)]
        found[0] = found[0][:, :, : width - (data.task == "regression")]
        if data.task == "regression":
            found.append(terms(y[:, None, None], slice(inputs, None), TARGET_MEAN, TARGET_STD))
        moments, sizes = torch.cat([part for part in found if part.numel()], 2).split(3)
        if signal:
            if optional := network.front.optional:  # so that devices are compared on the channels that they all have
                common = [place for place in range(inputs) if place not in optional]
                x = x[:, common] if common else network.front.filled(tensors, x)
            sizes = torch.cat([sizes, _roughness(x.clamp(-LARGEST, LARGEST)).double()], 2)
        members = (task.groups(y) * mask if groups > 1 else mask).double()
        # Not a matrix product, which ONNX Runtime 1.23 would fuse with its transpose into a kernel that lacks float64.
        logarithms = (members[:, :, None] * sizes[:, :, None]).sum(1)
        return {MOMENTS: (moments * mask.double()).sum(1), LOGARITHMS: logarithms}

    def conclude(tensors: Named) -> dict[str, Tensor]:
        """A column or class may have far fewer samples than the device, and then its figures would give them away."""
        (count, total, squares), (samples, logarithms) = tensors[MOMENTS], tensors[LOGARITHMS]
        mean = total / count.clamp(min=1)
        std = (squares / count.clamp(min=1) - mean * mean).clamp(min=0).sqrt()
        levels = torch.stack([torch.ones_like(mean), mean, std]).clamp(-LARGEST, LARGEST)
        sizes = torch.stack([torch.ones_like(samples), logarithms / samples.clamp(min=1) / 2]).float()
        return {LEVELS: levels.float() * (count >= MIN_SAMPLES), SIZES: sizes * (samples >= MIN_SAMPLES)}

    sums = {MOMENTS: torch.zeros(3, width).double(), LOGARITHMS: torch.zeros(2, groups, width + signal).double()}
    results = {LEVELS: torch.zeros(3, width), SIZES: torch.zeros(2, groups, width + signal)}
    ending = once("outlined", conclude, results | no_bounds(data)).sending(results)
    return summed("outline", outline, sums, "train").unsent + ending


def _within(x: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(x, centre + reach), centre - reach)


def _logarithm(power: Tensor) -> Tensor:
    """1 and the logarithm, or 0 and 0. Without zeros, a size does not depend on how often it rains or a flag is set."""
    return torch.stack([(power > 0).float(), power.masked_fill(power <= 0, 1).log()])


def _roughness(x: Tensor) -> Tensor:
    """Neighbouring rows' differences against their sums: for a wave, tan(pi * frequency / rate). [2, batch, 1]."""
    x = x - x.mean(2, keepdim=True)
    steps, swings = x[:, :, 1:] - x[:, :, :-1], x[:, :, 1:] + x[:, :, :-1]
    moving, logarithm = _logarithm((steps * steps).mean(2) / ((swings * swings).mean(2) + 1e-30))
    channels = moving.sum(1, keepdim=True)
    return torch.stack([channels.clamp(max=1), logarithm.sum(1, keepdim=True) / channels.clamp(min=1)])
