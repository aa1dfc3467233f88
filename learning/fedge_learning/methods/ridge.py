"""A closed-form head: ridge regression on the inputs of the model's last layer (as in Fed3R, Fanì et al., 2024).

Each device uploads the sums Z'Z and Z'Y over its features Z (with a column of ones) and targets Y (one-hot, for
classes). Their totals give the very head that pooled data would, in one round. The rest of the model stays as it is.

Z'Y holds the sum of each class's features. So a device leaves out any class of which it has fewer than ten samples.
"""

import logging

import numpy as np
import torch
from torch import Tensor

from fedge_core.errors import FedgeError, JobError
from fedge_core.job import Job, Section
from fedge_core.job.section import Positive
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import MIN_SAMPLES
from fedge_core.tensors import Array
from fedge_learning.method import Hooks, Method
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.passes import forward, head_of
from fedge_learning.routine import once, summed
from fedge_learning.symmetric import halved, whole

log = logging.getLogger(__name__)

COUNTS, GRAM = "local/counts", "local/gram"  # these two stay on the device
HALF, CROSS, SQUARES, WITHHELD = "local/half", "local/cross/", "local/squares", "local/withheld"

MAX_FEATURES = 4096  # half the Gram matrix of this many is an upload of 34 MB
MIN_ERROR = 0.01  # bounds how sharp the probabilities get when the fit is perfect
PENALTIES = np.logspace(-4, 2, 49)
SLACK = 0.1  # of a classifier's error on the training domains, given up for a stronger penalty, which travels better


class Settings(Section, frozen=True):
    penalty: Positive | None = None  # chosen from the sums


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    if (head := head_of(network, "ridge")).bias is None:
        raise JobError('training.method "ridge" needs a model whose last layer is a torch.nn.Linear with a bias')
    if head.in_features > MAX_FEATURES:
        raise JobError(f'training.method "ridge" takes at most {MAX_FEATURES} features, not {head.in_features}')
    task, cross, size = network.task, CROSS + MODEL + f"{network.head}.".lstrip("."), head.in_features + 1
    half = torch.zeros(size, size // 2 + 1, dtype=torch.float64 if job.wire.compression == "none" else torch.float32)

    def count(tensors: Named) -> dict[str, Tensor]:
        return {COUNTS: (task.groups(tensors["batch/y"]) * tensors["batch/mask"][:, None]).sum(0)}

    def moments(tensors: Named) -> dict[str, Tensor]:
        features = forward(network, tensors, tensors["batch/x"], train=False).features
        real = tensors["batch/mask"][:, None]
        mask = real * (task.groups(tensors["batch/y"]) * (tensors[COUNTS] >= MIN_SAMPLES)).sum(1, keepdim=True)
        z, y = torch.cat([features * mask, mask], 1).double(), (task.targets(tensors) * mask).double()
        return {GRAM: z.T @ z, cross: z.T @ y, SQUARES: (y * y).sum(), WITHHELD: (real - mask).sum()}

    def halve(tensors: Named) -> dict[str, Tensor]:
        return {HALF: halved(tensors[GRAM].to(half.dtype))}

    shapes = {GRAM: (size, size), cross: (size, task.outputs), SQUARES: (), WITHHELD: ()}
    sums = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    passes = summed("count", count, {COUNTS: torch.zeros(task.outputs, dtype=torch.float64)}, "train")
    passes += summed("moments", moments, sums, "train")
    return Hooks(before=passes.unsent + once("halve", halve, {HALF: half}).sending((HALF, cross, SQUARES, WITHHELD)))


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    totals, classifies = tally.totals, job.data.task == "classification"
    [cross_name] = (name for name in totals if name.startswith(CROSS))
    gram = whole(totals[HALF])
    rule = f"a device's sums leave out any class of which it has under {MIN_SAMPLES} samples"
    if not (samples := gram[-1, -1]) or (classifies and np.count_nonzero(totals[cross_name][-1]) < 2):
        raise FedgeError(f'"ridge" got sums of fewer than two classes, as {rule}; try training.method = "fedavg"')
    gram, cross = gram / samples, totals[cross_name] / samples

    # About the means, which leaves the bias free, and along the features' principal axes, where each penalty is cheap.
    mean, base = gram[-1, :-1], cross[-1]
    variances, axes = np.linalg.eigh(gram[:-1, :-1] - np.outer(mean, mean))
    variances, along = variances.clip(0), axes.T @ (cross[:-1] - np.outer(mean, base))
    # A penalty is relative to the features' mean variance, so it needs no retuning for their scale.
    penalties = np.array([settings.penalty]) if settings.penalty else PENALTIES
    shrunk = 1 / (variances + penalties[:, None] * max(variances.mean(), np.finfo(np.float32).eps))
    errors, gains = _left_out(shrunk, variances, along, totals[SQUARES] / samples - base @ base, samples)
    best = np.flatnonzero(errors <= errors.min() * (1 + SLACK * classifies))[-1]

    weight = axes @ (along * shrunk[best, :, None]) * (1 if settings.penalty else gains[best])
    bias = base - mean @ weight
    if classifies:
        # With Gaussian errors of this variance around one-hot targets, the log-odds are the fit divided by it.
        error = max(errors[best] / (len(base) - 1), MIN_ERROR)
        weight, bias = weight / error, bias / error
    log.info("ridge: the penalty is %.2g", penalties[best])
    notes = []
    if withheld := round(float(totals[WITHHELD])):
        notes.append(f"ridge: {withheld} of {round(samples) + withheld} training samples were not used, as {rule}")
    head = cross_name.removeprefix(CROSS)
    return Proposal(values={head + "weight": weight.T, head + "bias": bias}, notes=tuple(notes))


def _left_out(shrunk: Array, variances: Array, along: Array, spread: float, samples: float) -> tuple[Array, Array]:
    """For each penalty: the mean squared error on a sample left out of the fit, and the gain that makes it least.

    As in generalized cross-validation, each sample is taken to have the mean leverage h, so that without it the fit
    there would be (fit - h y) / (1 - h). The error is of that at its best scale: shrinkage as such changes no ranking.
    """
    power, h = np.square(along).sum(1), (shrunk @ variances + 1) / samples
    with_y, with_fit = shrunk @ power, np.square(shrunk) @ (variances * power)  # the fit's mean products
    agreement = (with_y - h * spread).clip(0)
    scale = agreement / (with_fit - 2 * h * with_y + h * h * spread).clip(1e-12 * spread + np.finfo(float).tiny)
    return (spread - scale * agreement).clip(0), scale * (1 - h)


# Its sums are of no use in part, or late.
ONCE = {"rounds": 1, "devices_per_round": None, "schedule": "sync", "buffer": None}
RIDGE = Method(
    "ridge", Settings, device, server, fixed=ONCE, grid={"methods.ridge.penalty": (0.03, 0.3, 3)}, steps=False
)
