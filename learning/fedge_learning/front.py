"""What comes before the model, in every graph and in the exported file: it turns raw samples into the model's input.

Its tensors are under input/. The survey sets them, and training leaves them alone.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Data, Job
from fedge_learning.log_mel import LogMel

INPUT = "input/"
MEAN, STD, LIMIT = "input/mean", "input/std", "input/limit"
USED = "input/used"
BACKBONE = "input/backbone"
MEL_MEAN, MEL_STD = "input/mel/mean", "input/mel/std"


class Front:
    """Each channel in deviations from its mean.

    A window lacks an optional channel if that has any NaN. The model is then given zeros there, so any model will do.
    `USED` silences one that no training device had, since the weights that read it are untrained.
    """

    def __init__(self, data: Data) -> None:
        self.raw = self.shape = data.sample_shape
        self.optional = data.optional_places if data.window else []

    def tensors(self) -> dict[str, Tensor]:
        channels = (self.raw[0],) + (1,) * (len(self.raw) - 1)
        scale = {MEAN: torch.zeros(channels), STD: torch.ones(channels), LIMIT: torch.tensor(torch.finfo().max)}
        return scale | ({USED: torch.ones(channels)} if self.optional else {})

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        if not self.optional:
            return self.scaled(tensors, x)
        silent = self.absent(x) | (tensors[USED] == 0)
        scaled = self.scaled(tensors, torch.where(silent, tensors[MEAN], x))
        if self.shape == self.raw:
            return scaled
        bands: Tensor = scaled.unflatten(1, (self.raw[0], -1))
        return bands.masked_fill(silent[..., None], 0).flatten(1, 2)

    def absent(self, x: Tensor) -> Tensor:
        """[batch, channels, 1], for a job with optional channels."""
        may = torch.tensor([[float(place in self.optional)] for place in range(self.raw[0])], device=x.device)
        return x.isnan().float().amax(2, keepdim=True) * may > 0

    def filled(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Raw samples, with its mean in each channel that is absent."""
        return torch.where(self.absent(x), tensors[MEAN], x) if self.optional else x

    def scaled(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        return ((x - tensors[MEAN]) / tensors[STD]).clamp(-tensors[LIMIT], tensors[LIMIT])

    def examples(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        """Raw samples such as devices have, to trace and check graphs with."""
        x = torch.randn(size, *self.raw, generator=random) * tensors[STD] + tensors[MEAN]
        x[1::4, self.optional[: self.raw[0] - 1]] = torch.nan
        return x


class Features(Front):
    """A backbone's. Its digest is among the model's tensors, so that a model's hash stands for the frozen part too."""

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {BACKBONE: torch.zeros(32, dtype=torch.uint8)}


class Table(Front):
    """The numbers, with the mean where one is missing; a flag for each that is missing; each text column one-hot.

    `USED` silences whichever of these never varied in the training data, since the weights that read it are untrained.
    """

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.numbers, self.sizes = len(data.channels), [len(values) for values in data.categories.values()]
        self.shape = (2 * self.numbers + sum(self.sizes),)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {USED: torch.ones(self.shape)}

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        missing = x.isnan()
        parts = [super().__call__(tensors, x).masked_fill(missing, 0), missing.float()] if self.numbers else []
        return torch.cat([*(part[:, : self.numbers] for part in parts), *self.one_hot(x)], 1) * tensors[USED]

    def one_hot(self, x: Tensor) -> list[Tensor]:
        """All zeros for NaN, or any other value that is not a category's index."""
        return [
            (x[:, column, None].round() == torch.arange(size, dtype=x.dtype, device=x.device)).float()
            for column, size in enumerate(self.sizes, self.numbers)
        ]

    def examples(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        x = super().examples(tensors, size, random)
        for column, categories in enumerate(self.sizes, self.numbers):
            x[:, column] = torch.randint(categories, (size,), generator=random)
        return x.masked_fill(torch.rand(x.shape, generator=random) < 0.1, torch.nan)


class Spectrogram(Front):
    """Each channel's log-mel bands, as channels of their own, each in deviations from its mean."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.data)
        model, window, rate = job.model, job.data.window, job.data.rate
        if not window or not rate:
            raise JobError("model.mel_bands needs a time series, with data.rate")
        if model.mel_frame > window:
            raise JobError(f"model.mel_frame is {model.mel_frame} rows, and data.window only {window}")
        self.log_mel = LogMel(model.mel_bands, model.mel_frame, model.mel_hop or model.mel_frame // 2, rate)
        self.shape = self.raw[0] * model.mel_bands, self.log_mel.frames(window)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {MEL_MEAN: torch.zeros(self.shape[0], 1), MEL_STD: torch.ones(self.shape[0], 1)}

    def scaled(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        # Clipping would distort a loud event, and the logarithm tames it anyway.
        return (self.log_mel((x - tensors[MEAN]) / tensors[STD]) - tensors[MEL_MEAN]) / tensors[MEL_STD]


def front_of(job: Job) -> Front:
    if job.model.mel_bands:
        return Spectrogram(job)
    if job.model.backbone:
        return Features(job.data)
    return Table(job.data) if job.data.kind == "table" else Front(job.data)
