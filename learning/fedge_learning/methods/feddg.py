"""FedDG's interpolation in frequency space (Liu et al., 2021), without its episodic, boundary-oriented training.

A sample keeps its phases, and the amplitudes of its lowest frequencies move a random part of the way to those of a
sample from the bank. The bank's entries belong to single samples, so a device writes there only with consent.
"""

from math import prod, tau
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.job import Job, Section
from fedge_core.learner import Proposal, Tally
from fedge_learning.bank import Bank, restocked
from fedge_learning.front import MEAN, STD
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine
from fedge_learning.styles import Chance, needs_positions

BANK = Bank("feddg", slots=32, writers=4)
LATEST = "local/feddg"  # the amplitudes of one sample of the latest batch
MAX_FREQUENCY = 16  # cycles in a sample


class Settings(Section, frozen=True):
    chance: Chance = 0.5
    band: Annotated[float, Meta(gt=0, le=0.5)] = 0.01  # the highest frequency that is mixed, in cycles a position


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    channels, *sizes = job.data.sample_shape
    tops = [min(max(1, int(settings.band * size)), MAX_FREQUENCY, (size - 1) // 2) for size in sizes]
    # A real sample's spectrum is symmetric, so half of the last axis stands for both.
    bands = [range(-top, top + 1) for top in tops[:-1]] + [range(tops[-1] + 1)]
    shape = channels, *map(len, bands)

    def mix(state: State, x: Tensor) -> Tensor:
        # Made from an input, or the compiler would store these matrices in the graph, which every board downloads.
        origin = 0 * state[STD].flatten()[0]
        cycles = [torch.tensor(band, device=x.device) for band in bands]
        positions = [origin + torch.arange(size, device=x.device) / size for size in sizes]
        angles = [tau * torch.outer(*pair) for pair in zip(positions, cycles, strict=True)]
        constant = torch.stack(torch.meshgrid(*cycles, indexing="ij")).abs().sum(0) == 0

        real, imaginary = _transform((x - state[MEAN]) / state[STD] / prod(sizes), None, [-a for a in angles])
        size = (real**2 + imaginary**2).sqrt()
        own = torch.where(constant, real, size)  # the mean keeps its sign, as a signal may lie either side of zero
        state[LATEST] = own[0]
        share, gate = torch.rand(2, len(x), *(1,) * len(shape), device=x.device)
        change = share * (gate < settings.chance) * (BANK.draw(state, own) - own) * (1 + (cycles[-1] > 0))
        cosine, sine = torch.where(constant, 1, real / (size + 1e-6)), imaginary / (size + 1e-6)
        return x + state[STD] * _transform(change * cosine, change * sine, [a.T for a in angles])[0]

    def latest(tensors: Named) -> tuple[Tensor, Tensor]:
        return tensors[LATEST], torch.ones_like(tensors[LATEST])

    after = Routine(tensors={LATEST: torch.zeros(shape)}) + BANK.deposit(job, shape, latest, "sample")
    return Hooks(augment=mix, after=after)


def _transform(real: Tensor, imaginary: Tensor | None, angles: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A Fourier transform as matrix products: each axis after the channels, times exp(i * its angles)."""
    for angle in angles:
        cos, sin, a = angle.cos(), angle.sin(), real.movedim(2, -1)
        if imaginary is None:
            real, imaginary = a @ cos, a @ sin
        else:
            b = imaginary.movedim(2, -1)
            real, imaginary = a @ cos - b @ sin, a @ sin + b @ cos
    assert imaginary is not None
    return real, imaginary


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    return restocked(BANK.name, tally, proposal)


def obstacle(job: Job) -> str | None:
    return (
        "shares every channel's spectrum, and data.optional may lack some"
        if job.data.optional
        else needs_positions(job)
    )


GRID = {"methods.feddg.band": (0.01, 0.05, 0.15), "methods.feddg.chance": (0.5, 0.1)}
# It comes first, so that the bank holds the spectra of samples as they were recorded.
FEDDG = Method("feddg", Settings, device, server, grid=GRID, obstacle=obstacle, order=-10)
