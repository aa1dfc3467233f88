"""An estimate of fine dust, with a range that should hold the truth four times in five (quantile regression)."""

import torch
from torch import Tensor, nn

LEVELS = 0.1, 0.5, 0.9


class Net(nn.Sequential):
    def __init__(self, inputs: int) -> None:
        super().__init__(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(LEVELS)))


def quantiles(outputs: Tensor) -> Tensor:
    """The outer two are distances from the median, so the three never cross."""
    below, median, above = outputs.unbind(1)
    return torch.stack([median - nn.functional.softplus(below), median, median + nn.functional.softplus(above)], 1)


class Quantiles:
    outputs = len(LEVELS)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The pinball loss (Koenker and Bassett, 1978)."""
        errors, levels = y[:, None] - quantiles(outputs), outputs.new_tensor(LEVELS)
        return torch.maximum(levels * errors, (levels - 1) * errors).sum(1)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs[:, 1:2]

    def answers(self, outputs: Tensor, scale: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        mean, std = scale
        low, _, high = (quantiles(outputs) * std + mean).unbind(1)
        return {"low": low, "high": high}

    def metrics(self, answers: dict[str, Tensor], y: Tensor) -> dict[str, Tensor]:
        low, high = answers["low"], answers["high"]
        missed = (low - y).relu() + (y - high).relu()
        # The interval score of Gneiting and Raftery (2007): a narrow range gains, and each miss costs.
        return {"coverage": (low <= y) & (y <= high), "width": high - low, "interval_error": high - low + 10 * missed}
