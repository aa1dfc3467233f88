"""The survey under differential privacy: it finds each channel's level and spread with no bounds given in advance.

Devices vote, in passes that take turns, each starting from the centre that the one before has found:

    size    for the octave of their distance from the centre. The peak in the noisy counts is the channel's unit.
    shift   for where their own mean lies, within two units of the centre. The centre moves by the noisy mean.

That narrows in on a level such as 1013 +- 5, as CoinPress does (Biswas et al., 2020). It ends with a size that has not
shrunk by much. All of one voter's votes in a pass have a norm of at most 1.
"""

from math import sqrt

import numpy as np
import torch
from torch import Tensor

from fedge_core.errors import listed
from fedge_core.job import Data, Job
from fedge_core.learner import VOTES, Proposal, Tally
from fedge_core.tensors import Array, Tensors
from fedge_learning import scales, survey
from fedge_learning.figures import MOMENTS, channel_count
from fedge_learning.front import LIMIT, MEAN, MEL_MEAN, MEL_STD, STD, Spectrogram
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, once

CENTRE, UNIT, PASSES = (f"shared/survey/{name}" for name in ("centre", "unit", "passes"))  # a unit of 0 is unknown
SHIFTING = "shared/survey/shifting"  # 1 in a shift, and 0 in a size

OCTAVES = range(-30, 50)
REACH = 2  # units
CLEAR = 4.5  # deviations of its noise, by which a peak must stand out
SETTLED, MOST_PASSES = 4, 9  # a unit that shrinks by less than this factor is the spread, and not the centre's error
PIXELS = 120.0, 64.0  # the mean and deviation that images are taken to have, failing better
BAND_STD = 3.0  # and a logarithm of power


def device(network: Network, data: Data) -> Routine:
    def vote(tensors: Named) -> dict[str, Tensor]:
        count, total, squares = tensors[MOMENTS]
        return {VOTES: ballots(total / count.clamp(min=1), squares / count.clamp(min=1), count > 0, tensors)}

    return survey.device(network, data).unsent + once("vote", vote, unknown(data)).sending([VOTES])


def unknown(data: Data) -> dict[str, Tensor]:
    channels = channel_count(data)
    shapes = {CENTRE: (channels,), UNIT: (channels,), PASSES: (1,), SHIFTING: (1,), VOTES: (channels, len(OCTAVES))}
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def ballots(mean: Tensor, square: Tensor, has: Tensor, tensors: Named) -> Tensor:
    """[..., channels, octaves], from each channel's mean, its mean square, and whether the voter has any value."""
    centre, octaves = tensors[CENTRE], torch.tensor(OCTAVES, dtype=torch.float64)
    distance = (square - mean * mean).abs() + (mean - centre) ** 2
    # Shared between the two nearest octaves, so that the peak's middle is not tied to them.
    size = (1 - ((distance + 1e-30).log()[..., None] / float(np.log(4)) - octaves).abs()).clamp(min=0)
    shift = ((mean - centre) / (REACH * tensors[UNIT] + 1e-30)).clamp(-1, 1)[..., None] * (octaves == 0).double()
    return (size + tensors[SHIFTING] * (shift - size)) * has.double()[..., None] / sqrt(len(centre))


def server(job: Job, tally: Tally, normalizes: bool) -> Proposal:
    """The totals lack the votes if the budget cannot pay for them."""
    centre, unit, passes = tally.model[CENTRE], tally.model[UNIT], tally.model[PASSES] + 1
    if (votes := tally.totals.get(VOTES)) is not None:
        votes, noise = votes * sqrt(len(unit)), tally.noise * sqrt(len(unit))
        if shifting := tally.model[SHIFTING]:
            centre, again = centre + REACH * unit * np.clip(votes[:, OCTAVES.index(0)] / tally.voters, -1, 1), True
        else:
            before, unit = unit, np.array([_peak(each, noise) or old for each, old in zip(votes, unit, strict=True)])
            again = bool(passes < MOST_PASSES and (unit if passes == 1 else SETTLED * unit < before).any())
        if again:
            return Proposal(values={CENTRE: centre, UNIT: unit, PASSES: passes, SHIFTING: 1 - shifting}, again=True)
    return conclusion(job, tally.model, centre, unit, normalizes)


def _peak(votes: Array, noise: float) -> float:
    """The size that most voters gave, or 0 if none stands out."""
    windows = np.convolve(votes, np.ones(3), "valid")
    if windows[first := int(windows.argmax())] < CLEAR * sqrt(3) * noise:
        return 0.0
    return float(2 ** np.average(OCTAVES[first : first + 3], weights=votes[first : first + 3].clip(0)))


def conclusion(job: Job, model: Tensors, centre: Array, unit: Array, normalizes: bool) -> Proposal:
    data, inputs, found = job.data, job.data.sample_shape[0], unit > 0
    mean, std = np.where(found, centre, 0), np.where(found, unit, 1)
    if data.kind == "images" and not found[:inputs].all():
        mean[:inputs], std[:inputs], found[:inputs] = *PIXELS, True
    found[len(data.channels) : len(data.features)] = True  # a category's index has no scale

    values = scales.for_target(job, model, mean[inputs:], std[inputs:])
    if normalizes:
        values |= {MEAN: mean[:inputs].reshape(model[MEAN].shape), STD: std[:inputs].reshape(model[STD].shape)}
        values |= {LIMIT: np.array(survey.OUTLIER)} if found.all() else {}
        if job.model.mel_bands:
            front = Spectrogram(job)
            white = front.log_mel(torch.randn(8, *front.raw, generator=torch.Generator().manual_seed(0)))
            values |= {MEL_MEAN: white.mean((0, 2))[:, None].numpy(), MEL_STD: np.full_like(model[MEL_STD], BAND_STD)}
    names = [*(data.features or ["the data"] * inputs), *[data.label] * (data.task == "regression")]
    if not normalizes or not (raw := [name for name, known in zip(names, found, strict=True) if not known]):
        return Proposal(values=values)
    note = (
        f"privacy: too few devices agree on the scale of {listed(list(dict.fromkeys(raw)))} to find it within the "
        "budget, so the model takes raw values there; unless they are near 1 in size, rescale them on the devices"
    )
    return Proposal(values=values, notes=(note,))
