"""The anomaly detector: fixed figures of a sample, and their Mahalanobis distance from the nearest of a few Gaussians.

Each Gaussian is one way of running normally. `methods/mixture.py` fits them. Every figure is on a scale where 1 is a
large change: a deviation of the fleet's data, or a factor of e in amplitude.
"""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor, nn

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_learning.front import front_of
from fedge_learning.log_mel import LogMel

BANDS, FEWEST_BANDS = 48, 4  # over all channels, and for each
SHORTEST_FRAME, LONGEST_FRAME = 8, 256  # rows
FAINT = 1e-6  # of the fleet's power; all that is fainter is alike
NEIGHBOURS = 2  # later channels that each is correlated with
FLAG = 0.2  # what a table's flag or category counts for, beside a number's deviation
COMPONENTS, MOST_COMPONENTS = 6, 32
MOST_FIGURES, USUAL_WEIGHTS = 2048, 1 << 18


class _Signal(nn.Module):
    """Each channel's spectrum, mean, swing and kurtosis, and how channels move together."""

    def __init__(self, channels: int, window: int, bands: int | None) -> None:
        super().__init__()
        frame = min(1 << window.bit_length() >> 2, LONGEST_FRAME)
        bands = min(bands or max(BANDS // channels, FEWEST_BANDS), frame // 2 - 1)
        # At so low a rate the mel scale is even.
        self._spectrum = LogMel(bands, frame, frame // 2, 1.0) if frame >= SHORTEST_FRAME else None

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(2, keepdim=True)
        variance = ((x - mean) * (x - mean)).mean(2, keepdim=True) + FAINT
        shape = (x - mean) / variance.sqrt()
        squares = shape * shape
        pairs = [(shape[:, :-gap] * shape[:, gap:]).mean(2) for gap in range(1, min(x.shape[1], NEIGHBOURS + 1))]
        bands = [(self._spectrum(x).exp().mean(2) + FAINT).log() / 2] if self._spectrum else []
        parts = *bands, mean, variance.log() / 2, ((squares * squares).mean(2) + 1e-3).log(), *pairs
        return torch.cat([part.flatten(1) for part in parts], 1)


class _Spectrogram(nn.Module):
    """Each band's level, and how much it varies from frame to frame."""

    def forward(self, x: Tensor) -> Tensor:
        level = x.mean(2, keepdim=True)
        return torch.cat([level[:, :, 0], (((x - level) * (x - level)).mean(2) + FAINT).sqrt()], 1)


class _Row(nn.Module):
    def __init__(self, numbers: int) -> None:
        super().__init__()
        self._numbers = numbers

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.where(torch.arange(x.shape[1], device=x.device) < self._numbers, 1.0, FLAG)


class Mixture(nn.Module):
    def __init__(self, figures: nn.Module, size: int, components: int) -> None:
        super().__init__()
        self.figures = figures
        self.centres = nn.Parameter(torch.zeros(components, size))
        self.whitenings = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(components))
        for weight in self.whitenings.parameters():
            nn.init.eye_(weight)

    def forward(self, x: Tensor) -> Tensor:
        offsets = self.figures(x)[:, None] - self.centres
        return distances(offsets, list(self.whitenings)).amin(1, keepdim=True)


def distances(offsets: Tensor, whitenings: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """From [batch, components, figures] to [batch, components]: root mean squares, about 1 for normal data.

    int8 clips a layer's input to the range that normal data gave it, so each offset goes in at one size.
    """
    size = offsets.abs().amax(2, keepdim=True) + FAINT
    whitened = torch.stack(
        [whiten(unit) for whiten, unit in zip(whitenings, (offsets / size).unbind(1), strict=True)], 1
    )
    return (whitened * whitened).mean(2).sqrt() * size[:, :, 0]


def mixture(job: Job, components: int | None = None, bands: int | None = None) -> nn.Module:
    shape = front_of(job).shape
    for name, value, most in ("components", components, MOST_COMPONENTS), ("bands", bands, LONGEST_FRAME // 2 - 1):
        if value is not None and not (type(value) is int and 1 <= value <= most):
            raise JobError(f"model.args.{name} must be a whole number from 1 to {most}")
    figures = _figures(job, shape, bands)
    if (size := prod(figures(torch.zeros(1, *shape)).shape)) > MOST_FIGURES:
        raise JobError(f'model "mixture" takes at most {MOST_FIGURES:,} figures of a sample, and these have {size:,}')
    return Mixture(figures, size, components or min(max(USUAL_WEIGHTS // size**2, 1), COMPONENTS))


def _figures(job: Job, shape: Sequence[int], bands: int | None) -> nn.Module:
    data = job.data
    if data.window and not job.model.mel_bands:
        return _Signal(shape[0], data.window, bands)
    if bands:
        raise JobError("model.args.bands is for a time series without model.mel_bands")
    if data.kind == "table":
        return _Row(len(data.channels))
    return _Spectrogram() if data.window else nn.Flatten()
