"""How unlike the training data an input is: its Mahalanobis distance from the nearest class (Lee et al., 2018).

The distance is taken in a sketch of a few numbers. Most are sums of the features that the model's last layer reads.
Networks map noise and flat lines onto ordinary features, so for signals and images the rest come from the raw input:
the logarithms of each channel's roughness, and of the whole input's size. int8 clips a value that lies far out before
any feature sees it, so for a row they are its normalized numbers, and the share of them that is missing.

Training devices send each class's sum of sketches, and the sum of their products, which give the means and a shared
covariance. Then they count how far their validation samples lie, which sets the distance that is called 1.
"""

import numpy as np
import torch
from torch import Tensor, nn

from fedge_core.job import Job
from fedge_core.plan import MIN_SAMPLES
from fedge_core.tensors import Tensors
from fedge_learning.front import STD, Features, Front, Table, front_of
from fedge_learning.network import Named, Network
from fedge_learning.passes import forward
from fedge_learning.routine import Routine, once, summed

WHITENING, CENTRES = "novelty/whitening", "novelty/centres"
MOMENTS = "local/novelty/moments"  # this stays on the device
SUMS, PRODUCTS, BEYOND = "local/novelty/sums", "local/novelty/products", "local/novelty/beyond"

FEATURES, CHANNELS = 16, 12  # numbers in a sketch, at most; beyond that several are added together
CLASSES = 64  # that have a centre of their own; the others share one with those that a device has too few of
FAINT = 1e-3  # of a channel's deviation in training: a signal that moves less is flat
LARGEST = 1e6  # a glitch must not make a device's sums too large to add up
SHRINKAGE = 0.01
LEAST_SPREAD = 0.025  # of a raw figure, so that a change of a few percent is never news
LEAST_FEATURE_SPREAD = 0.03  # of a feature's, against their mean; int8 rounds them, and wakes some that were dead
FALSE_ALARMS = 0.005  # among the validation samples
LIMITS = 2 ** (np.arange(2, 42) / 8)  # to choose from, as multiples of a training sample's usual distance


def _channels(front: Front) -> int:
    """Of the raw input, that give figures of their own."""
    if isinstance(front, Table):
        return front.numbers
    return 0 if isinstance(front, Features) or (len(front.raw) > 1 and front.raw[-1] <= 2) else front.raw[0]


class Gauge:
    def __init__(self, network: Network) -> None:
        head = network.module.get_submodule(network.head) if network.head is not None else None
        features = head.in_features if isinstance(head, nn.Linear) else network.task.shape[0]
        self._front, self._channels = network.front, _channels(network.front)
        # The place in the sketch that each feature, and then each raw figure, is added to.
        places = [at % FEATURES for at in range(features)]
        places += [min(features, FEATURES) + at % CHANNELS for at in range(self._channels)]
        places += [max(places) + 1] * bool(self._channels)
        self._places, self.size = places, max(places) + 1
        self.classes = min(network.task.group_count, CLASSES)

    def placeholders(self) -> dict[str, Tensor]:
        return {WHITENING: torch.eye(self.size), CENTRES: torch.zeros(self.classes + 1, self.size)}

    def __call__(self, tensors: Named, x: Tensor, features: Tensor) -> Tensor:
        """The novelty of raw samples, given the input of the model's last layer, or else its scores."""
        whitened = self.sketch(tensors, x, features, tensors[WHITENING])
        distances: Tensor = torch.linalg.vector_norm(whitened[:, None] - tensors[CENTRES], dim=2)
        return distances.amin(1)

    def sketch(self, tensors: Named, x: Tensor, features: Tensor, matrix: Tensor) -> Tensor:
        """The sketches times a matrix, in as few operators as can be: a small model's time goes into starting them."""
        features = features.flatten(2).mean(2) if features.ndim > 2 else features
        if self._channels and x.ndim == 2:
            numbers, missing = (
                Front.__call__(self._front, tensors, x)[:, : self._channels],
                x[:, : self._channels].isnan(),
            )
            features = torch.cat([features, numbers.masked_fill(missing, 0), missing.float().mean(1, keepdim=True)], 1)
        elif self._channels:
            x = self._front.filled(tensors, x)
            axes, std = tuple(range(2, x.ndim)), tensors[STD].flatten()
            roughness = torch.linalg.vector_norm(x[..., 1:] - x[..., :-1], dim=axes)
            size = torch.linalg.vector_norm(x.flatten(1), dim=1, keepdim=True)
            floors = FAINT * float(np.prod(self._front.raw[1:])) ** 0.5 * torch.cat([std, std.mean(0, keepdim=True)])
            features = torch.cat([features, (torch.cat([roughness, size], 1) + floors).log()], 1)
        return features @ matrix.index_select(0, torch.tensor(self._places, device=matrix.device))


def gathering(network: Network) -> Routine:
    gauge = Gauge(network)
    size, groups = gauge.size + 1, gauge.classes + 1
    upper = np.ravel_multi_index(np.triu_indices(gauge.size), (size, size)).tolist()

    def moments(tensors: Named) -> dict[str, Tensor]:
        x, real = tensors["batch/x"], tensors["batch/mask"][:, None]
        features = forward(network, tensors, x, train=False).features.clamp(-LARGEST, LARGEST)
        unchanged = torch.eye(gauge.size, device=x.device)
        sketch = gauge.sketch(
            tensors, network.front.filled(tensors, x).clamp(-(LARGEST**2), LARGEST**2), features, unchanged
        )
        z, own = torch.cat([sketch, torch.ones_like(real)], 1), network.task.groups(tensors["batch/y"])[:, : groups - 1]
        members = torch.cat([own, 1 - own.sum(1, keepdim=True)], 1) * real
        return {MOMENTS: ((members[:, :, None] * z[:, None]).flatten(1).T @ z).reshape(groups, size, size)}

    def conclude(tensors: Named) -> dict[str, Tensor]:
        """A class's sum would give away its few samples. Such classes are pooled, or if still too few, left out."""
        each = tensors[MOMENTS]
        kept = each[:-1] * (each[:-1, -1:, -1:] >= MIN_SAMPLES)
        rest = each[-1:] + (each[:-1] - kept).sum(0, keepdim=True)
        kept = torch.cat([kept, rest * (rest[:, -1:, -1:] >= MIN_SAMPLES)])
        products = kept.sum(0).flatten().float().index_select(0, torch.tensor(upper, device=each.device))
        return {SUMS: kept[:, -1].float(), PRODUCTS: products}

    passing = summed("sketch", moments, {MOMENTS: torch.zeros(groups, size, size, dtype=torch.float64)}, "train")
    results = {SUMS: torch.zeros(groups, size), PRODUCTS: torch.zeros(len(upper))}
    return passing.unsent + once("pool", conclude, results).sending(results)


def fitted(job: Job, totals: Tensors) -> Tensors:
    """From the totals of `gathering`: what `measuring` reads. Empty if they hold no samples."""
    if SUMS not in totals or not (present := totals[SUMS][:, -1] > 0).any():
        return {}
    sums, counts = totals[SUMS][present, :-1].astype(np.float64), totals[SUMS][present, -1:]
    means, size = sums / counts, sums.shape[1]
    products = np.zeros((size, size))
    products[np.triu_indices(size)] = totals[PRODUCTS]
    covariance = (products + np.triu(products, 1).T - means.T @ sums) / counts.sum()

    channels = _channels(front_of(job))
    is_raw = np.arange(size) >= size - min(channels, CHANNELS) - bool(channels)
    variances = covariance.diagonal().clip(0)
    least = np.where(is_raw, LEAST_SPREAD**2, LEAST_FEATURE_SPREAD**2 * variances[~is_raw].mean())
    rounding = 1e-5 * products.diagonal() / counts.sum() + 1e-12  # of the sums, which were float32
    factor = np.linalg.cholesky(covariance + np.diag(SHRINKAGE * variances + least + rounding))
    whitening = np.triu(np.linalg.inv(factor).T / size**0.5).astype(np.float32)
    centres = means @ whitening
    # A class that no device had enough of repeats another's centre.
    return {WHITENING: whitening, CENTRES: centres[(np.cumsum(present) - 1).clip(0)].astype(np.float32)}


def measuring(network: Network) -> Routine:
    gauge = Gauge(network)

    def beyond(tensors: Named) -> dict[str, Tensor]:
        x, real = tensors["batch/x"], tensors["batch/mask"][:, None]
        found = gauge(tensors, x, forward(network, tensors, x, train=False).features)
        limits = torch.tensor([-1, *LIMITS], dtype=x.dtype, device=x.device)
        return {BEYOND: ((found[:, None] > limits) * real).sum(0)}

    counting = summed("distances", beyond, {BEYOND: torch.zeros(1 + len(LIMITS))}, "validation")
    return Routine(tensors=gauge.placeholders()) + counting


def settled(tensors: Tensors, totals: Tensors) -> Tensors:
    """`fitted`'s tensors, scaled by the totals of `measuring`. Empty if no device had validation samples."""
    if not tensors or BEYOND not in totals or not totals[BEYOND][0]:
        return {}
    samples, beyond = totals[BEYOND][0], totals[BEYOND][1:]
    limit = LIMITS[min(int(np.count_nonzero(beyond > FALSE_ALARMS * samples)), len(LIMITS) - 1)]
    # The farthest of a few samples is nearer than the farthest of many, so few leave a margin.
    limit *= max(1.0, 1 / (FALSE_ALARMS * samples)) ** 0.2
    return {name: (tensors[name] / limit).astype(np.float32) for name in (WHITENING, CENTRES)}
