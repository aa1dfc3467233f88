"""Fits the anomaly detector from summed statistics: trimmed k-means (Cuesta-Albertos et al., 1997), then a covariance
for each cluster. No step is taken.

In each round a device scores its training samples and leaves out the worst `data.contamination` of them. The rest go
to their nearest Gaussians, and for each of those it uploads a count, a sum, and a sum of products.

    round 1      one mean, and each figure's variance
    round 2      the same, now without outliers; then a few centres are scattered closely around that mean
    rounds 3, 4  they move apart
    rounds 5, 6  each gets its covariance; a Gaussian with too few samples to be normal running is then dropped
    round 7      only the scores are counted, which gives the fleet's threshold

Distances under a full covariance come last, since a cluster of faults stretches it towards itself and so hides.

The same samples are summed round after round, and two rounds' sums might differ by just one. So each sample has a new
random weight in each round.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from fedge_core.errors import FedgeError
from fedge_core.job import Job, Section
from fedge_core.job.model import DETECTOR
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import MIN_SAMPLES
from fedge_core.tensors import Array, Tensors, generator
from fedge_learning import thresholds
from fedge_learning.front import USED
from fedge_learning.histograms import quantile
from fedge_learning.method import Hooks, Method
from fedge_learning.models.mixture import Mixture, distances
from fedge_learning.network import MODEL, Named, Network, in_numpy
from fedge_learning.routine import once, summed
from fedge_learning.symmetric import halved, whole
from fedge_learning.thresholds import FRESH, TRAINED

CENTRES, WHITENING = MODEL + "centres", MODEL + "whitenings.{}.weight"
COUNTS, MOMENTS, CUT = "local/counts", "local/moments", "local/cut"  # these three stay on the device
SUMS, PRODUCTS = "local/sums", "local/products"  # of offsets from the centres; the sums end with that of the weights

SCATTERED, FULL, LAST_FIT, ROUNDS = 2, 5, 6, 7
FLOOR = 0.05  # the least deviation of any figure, so that a change of a few percent is never news
SHRINKAGE = 0.01  # of each figure's variance over all the data, added to each Gaussian's
IN_FLEET, ON_DEVICE = 100, 25  # samples that it takes for one more Gaussian


def device(network: Network, job: Job, settings: Section) -> Hooks:
    module = network.module
    assert isinstance(module, Mixture)
    components, size = module.centres.shape

    def nearest(tensors: Named) -> Tensor:
        return network(tensors, tensors["batch/x"], train=False)[0]

    def cut(tensors: Named) -> dict[str, Tensor]:
        return {CUT: quantile(tensors[TRAINED], tensors["hyper/keeps"])}

    def moments(tensors: Named) -> dict[str, Tensor]:
        offsets = module.figures(network.front(tensors, tensors["batch/x"]))[:, None] - tensors[CENTRES]
        each = distances(offsets, [partial(linear, weight=tensors[WHITENING.format(k)]) for k in range(components)])
        own = (each.argmin(1)[:, None] == torch.arange(components, device=each.device)).float()
        members = own * (each.amin(1, keepdim=True) <= tensors[CUT]) * tensors["batch/mask"][:, None]
        weighed = members * (0.5 + torch.rand_like(members[:, :1]))
        z = torch.cat([offsets, torch.ones_like(offsets[:, :, :1])], 2).transpose(0, 1)
        return {COUNTS: members.sum(0), MOMENTS: (z * weighed.T[:, :, None]).transpose(1, 2) @ z}

    def conclude(tensors: Named) -> dict[str, Tensor]:
        """What the round has no use for is sent as zeros, which take no room."""
        enough = (tensors[COUNTS] >= MIN_SAMPLES) * tensors["hyper/fits"]
        kept = tensors[MOMENTS].float() * enough[:, None, None]
        squares, others = halved(kept[:, :-1, :-1]).split([1, size // 2], 2)
        return {
            SUMS: kept[:, -1],
            PRODUCTS: torch.cat([squares, others * tensors["hyper/full"]], 2),
        }

    shapes = {COUNTS: (components,), MOMENTS: (components, size + 1, size + 1)}
    sums = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    results = {SUMS: torch.zeros(components, size + 1), PRODUCTS: torch.zeros(components, size, size // 2 + 1)}
    return Hooks(
        before=thresholds.counting(nearest)
        + once("cut", cut, {CUT: torch.zeros(())})
        + summed("moments", moments, sums, "train").unsent
        + once("withhold_few", conclude, results).sending(results)
    )


def hyper(job: Job, settings: Section, round: int) -> dict[str, float]:
    return {"fits": float(round <= LAST_FIT), "full": float(round >= FULL), "keeps": 1 - job.data.contamination}


@dataclass(frozen=True)
class _Clusters:
    sizes: Array
    centres: Array
    scatters: Array  # each one's sum of products about its centre

    @property
    def mean(self) -> Array:
        return np.asarray(self.sizes @ self.centres / self.sizes.sum())

    @property
    def variances(self) -> Array:
        """Of each figure, over all the clusters together."""
        within = self.scatters.sum(0).diagonal().clip(0)
        return np.asarray((within + self.sizes @ np.square(self.centres - self.mean)) / self.sizes.sum())


def server(job: Job, settings: Section, tally: Tally, proposal: Proposal) -> Proposal:
    totals, components = tally.totals, len(tally.model[CENTRES])
    if tally.round > LAST_FIT:
        histograms = (torch.tensor(totals.get(name, 0 * totals[TRAINED])) for name in (TRAINED, FRESH))
        return Proposal(values=in_numpy(thresholds.fitted(job.data, *histograms)))
    clusters = _clusters(totals, tally.model[CENTRES])
    samples, centres = clusters.sizes.sum(), clusters.centres
    if tally.round < FULL:
        deviations = np.sqrt(clusters.variances + FLOOR**2)
        if tally.round == SCATTERED:
            count = int(np.clip(min(samples / IN_FLEET, samples / max(tally.devices, 1) / ON_DEVICE), 1, components))
            scatter = generator("centres", job.seed).normal(size=(count, len(deviations)))
            centres = clusters.mean + 0.05 * deviations * scatter
        whitenings = np.array([np.diag(1 / deviations)] * len(centres))
    else:
        whitenings = np.tril(np.linalg.inv(np.linalg.cholesky(_covariances(clusters))))
    if tally.round == LAST_FIT:
        common = clusters.sizes >= min(job.data.contamination * samples, clusters.sizes.max())
        centres, whitenings = centres[common], whitenings[common]

    # Those left over repeat the first, and so get no samples.
    chosen = [k if k < len(centres) else 0 for k in range(components)]
    values = {CENTRES: centres[chosen]} | {WHITENING.format(k): whitenings[own] for k, own in enumerate(chosen)}
    # A table's column that never varied in training is just where a fault may show.
    return Proposal(values=values | ({USED: np.ones_like(tally.model[USED])} if USED in tally.model else {}))


def _clusters(totals: Tensors, centres: Array) -> _Clusters:
    if not (present := totals[SUMS][:, -1] > 0).any():
        raise FedgeError(
            f"no device has {MIN_SAMPLES} normal samples of one kind, once the share data.contamination is left out; "
            "record more"
        )
    sums = totals[SUMS][present].astype(np.float64)
    sizes, shifts = sums[:, -1], sums[:, :-1] / sums[:, -1:]
    scatters = whole(totals[PRODUCTS][present]) - sums[:, :-1, None] * shifts[:, None]
    return _Clusters(sizes, centres[present] + shifts, scatters)


def _covariances(clusters: _Clusters) -> Array:
    """Each is drawn towards the pooled one, and that towards its diagonal, as if by one more sample for each figure."""
    size, samples, scatter = clusters.centres.shape[1], clusters.sizes.sum(), clusters.scatters.sum(0)
    pooled = (scatter + size * np.diag(scatter.diagonal()) / samples) / (samples + size)
    own = (clusters.scatters + size * pooled) / (clusters.sizes + size)[:, None, None]
    return np.asarray(own + np.diag(SHRINKAGE * clusters.variances + FLOOR**2))


# Its sums are of no use in part, or late.
IN_STEP = {"rounds": ROUNDS, "devices_per_round": None, "schedule": "sync", "buffer": None}
MIXTURE = Method(DETECTOR, Section, device, server, hyper, fixed=IN_STEP, steps=False)
