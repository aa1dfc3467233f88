"""Modality dropout (Neverova et al., 2016): sensors that a device may lack are now and then taken from a sample.

So the devices that have them also teach the model to do without, and it is ready for a site that lacks one that all
the training devices had.
"""

import torch
from torch import Tensor

from fedge_core.job import Data, Job, Section
from fedge_core.job.section import Fraction
from fedge_learning.distortions import triples
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Network


class Settings(Section, frozen=True):
    chance: Fraction = 0.25  # for each sample and sensor


def sensors(data: Data) -> list[list[int]]:
    """The optional channels, with those of a triple together."""
    places = data.optional_places
    whole = [list(triple) for triple in triples(data.features) if set(triple) <= set(places)]
    return whole + [[place] for place in places if not any(place in triple for triple in whole)]


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    members = [[float(place in sensor) for place in range(network.shape[0])] for sensor in sensors(job.data)]

    def augment(tensors: State, x: Tensor) -> Tensor:
        drawn = (torch.rand(len(x), len(members), device=x.device) < settings.chance).float()
        dropped = (drawn @ torch.tensor(members, device=x.device)).view(*x.shape[:2], *[1] * (x.ndim - 2))
        left = ((1 - dropped) * (~x.isnan()).float()).amax(list(range(1, x.ndim)), keepdim=True)
        return x.masked_fill(dropped * left > 0, torch.nan)

    return Hooks(augment=augment)


def obstacle(job: Job) -> str | None:
    return None if job.data.optional else "needs data.optional, the channels that a device may lack"


BLACKOUT = Method("blackout", Settings, device, grid={"methods.blackout.chance": (0.25, 0.1, 0.5)}, obstacle=obstacle)
