"""The survey under sample-level privacy: each channel's level and spread, with no bounds given in advance.

Every sample votes, with a norm of at most 1, and each device adds noise to its sum. The first pass counts the samples'
sizes, in wide bins, for a first unit. Each later one takes the mean and the mean square within two units of the centre,
which gives the next centre and unit, as CoinPress does (Biswas et al., 2020). It ends when the units have settled.

A device's samples differ in size far more than devices do, so the peak that `private_survey.py` seeks is of no use.
"""

from math import log, sqrt

import numpy as np
import torch
from torch import Tensor

from fedge_core.job import Data, Job
from fedge_core.learner import VOTES, Proposal, Tally
from fedge_core.plan import Stage
from fedge_core.tensors import Array
from fedge_learning.figures import channel_count
from fedge_learning.network import Named
from fedge_learning.private_survey import CENTRE, CLEAR, PASSES, REACH, UNIT, conclusion
from fedge_learning.routine import Routine

BASE, POWERS = 8, range(-10, 17)  # the bins' middles
FEW = 0.05  # of the samples, which are not enough to set a unit
SHRUNK, GROWN, MOST_PASSES = 0.5, 1.3, 6  # a unit that changes by a factor between those two has settled
BLURRED = 0.3  # noise on a mean vote, with which a pass would tell nothing


def device(data: Data) -> Routine:
    inputs, channels = data.sample_shape[0], channel_count(data)

    def vote(tensors: Named) -> dict[str, Tensor]:
        x, y, mask = tensors["batch/x"], tensors["batch/y"], tensors["batch/mask"]
        parts = [x.reshape(len(mask), inputs, -1), y[:, None, None]][: 1 + channels - inputs]
        moments = [_moments(*pair) for pair in zip(parts, tensors[CENTRE].split(inputs), strict=True)]
        shift, square, present = torch.cat(moments, 2)[..., None]
        bins, reach = torch.arange(len(POWERS), device=x.device), REACH * tensors[UNIT][:, None] + 1e-30
        power = ((square + 1e-30).log() / (2 * log(BASE))).float().round() - POWERS[0]
        near = (shift / reach).clamp(-1, 1).float(), 2 * (square / (reach * reach)).clamp(max=1).float() - 1
        refining = (near[0] * (bins == 0) + near[1] * (bins == 1)) / sqrt(2)
        refining = torch.where(present > 0, refining, (bins == 2).float())
        votes = torch.where(tensors[PASSES] > 0, refining, ((power == bins) & (present > 0)).float())
        return {VOTES: (votes * mask[:, None, None]).sum(0) / sqrt(channels)}

    shapes = {CENTRE: channels, UNIT: channels, PASSES: 1}
    first = {name: torch.zeros(size, dtype=torch.float64) for name, size in shapes.items()}
    votes = {VOTES: torch.zeros(channels, len(POWERS))}
    return Routine({"vote": vote}, first | votes, (Stage("vote", "train"),)).sending(votes)


def _moments(raw: Tensor, centre: Tensor) -> Tensor:
    """From [batch, channels, values]: the mean and mean square about the centre, and 1 if there is any value."""
    present = (~raw.isnan()).double()
    x, count = (raw.masked_fill(raw.isnan(), 0).double() - centre[:, None]) * present, present.sum(2)
    return torch.stack([x.sum(2) / count.clamp(min=1), (x * x).sum(2) / count.clamp(min=1), count.clamp(max=1)])


def server(job: Job, tally: Tally, normalizes: bool) -> Proposal:
    """The tally's voters are samples."""
    centre, unit, passes = tally.model[CENTRE], tally.model[UNIT], tally.model[PASSES] + 1
    scale = sqrt(len(unit)) / tally.voters
    votes, noise = scale * tally.totals[VOTES], scale * tally.noise
    if passes == 1:
        unit = np.array([_first_unit(each, noise) for each in votes])
        if again := bool(sqrt(2) * noise < BLURRED and (normalizes or job.data.task == "regression")):
            unit = np.where(unit > 0, unit, 1.0)  # a guess, which the next passes mend
    else:
        present = np.maximum(1 - votes[:, 2] * (votes[:, 2] > CLEAR * noise), FEW)
        shift, square = np.clip(sqrt(2) * votes[:, :2].T / present, -1, 1)
        # A variance that is lost in the noise may be as large as that.
        change = REACH * np.sqrt(np.maximum((square + 1) / 2 - shift**2, noise / present / sqrt(2)))
        # Votes at the limit hide how far out their samples lie, so a unit that grows is made to grow fast.
        grows = (change > GROWN) | (np.abs(shift) > 1 / GROWN)
        again = bool(passes < MOST_PASSES and (grows | (change < SHRUNK)).any())
        if again:  # pass after pass, the limit would wear down the unit of a channel that is mostly one value
            change = np.where(change < SHRUNK, change, 1)
        centre, unit = centre + REACH * unit * shift, unit * np.where(grows, 2 * REACH if again else REACH, change)
    if again:
        return Proposal(values={CENTRE: centre, UNIT: unit, PASSES: passes}, again=True)
    return conclusion(job, tally.model, centre, unit, normalizes)


def _first_unit(shares: Array, noise: float) -> float:
    """The largest size that many samples have, or 0 if none stands out."""
    clear = np.flatnonzero(shares > max(CLEAR * noise, FEW))
    return float(BASE) ** POWERS[clear[-1]] if len(clear) else 0.0
