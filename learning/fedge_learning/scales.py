"""The coordinator's half of the survey: the devices' sums become the front end's tensors, and notes on the data."""

import numpy as np

from fedge_core.errors import listed
from fedge_core.job import Data, Job
from fedge_core.learner import Proposal, Tally
from fedge_core.tensors import Array, Tensors
from fedge_learning.figures import BANDS, CATEGORIES, MOMENTS, PRESENT, RESOLUTION, SAMPLES
from fedge_learning.front import LIMIT, MEAN, MEL_MEAN, MEL_STD, STD, USED
from fedge_learning.odd_units import sifted, unbelievable
from fedge_learning.survey import OUTLIER
from fedge_learning.tasks.regression import BASELINE, TARGET_MEAN, TARGET_STD

MIN_BAND_STD = 0.5  # of a logarithm of power; a steadier band would only have its rounding magnified
WITHHELD = (
    "every device keeps its data's scale to itself, under its owner's --epsilon, so the model takes raw values; "
    "unless they are near 1 in size, rescale them on the devices"
)


def server(job: Job, tally: Tally, normalizes: bool) -> Proposal:
    """`normalizes` is false if the job says so, or if the model comes from a run that has normalized it."""
    data, totals, inputs = job.data, tally.totals, job.data.sample_shape[0]
    if not totals[SAMPLES].any() and not totals[PRESENT].any():
        return Proposal(notes=(WITHHELD,))
    remarks, sums = sifted(job, totals, tally.each)
    mean, spread = _mean_and_std(sums[MOMENTS])
    std = np.where(spread > 0, spread, 1)

    shape = tally.model[MEAN].shape
    scale = {MEAN: mean[:inputs].reshape(shape), STD: std[:inputs].reshape(shape)}
    if bands := job.model.mel_bands:
        level, swing = _mean_and_std(sums[BANDS])
        scale[MEL_MEAN] = (level - 2 * np.log(std[:inputs]).repeat(bands))[:, None]
        scale[MEL_STD] = np.maximum(swing, MIN_BAND_STD)[:, None]
    values = scale | {LIMIT: np.array(OUTLIER)} if normalizes else {}
    if USED in tally.model:
        table = data.kind == "table"
        used = _used(data, totals, spread) if table else totals[PRESENT][:inputs, None] > 0
        afresh = normalizes if table else not job.model.weights
        values |= {USED: used} if afresh else _woken(data, tally.model | values, used > 0, scale)
    values |= for_target(job, tally.model, mean[inputs:], std[inputs:])
    notes = _notes(job, totals)
    if absurd := [device for device in unbelievable(tally.each) if not remarks.get(device)]:
        notes.append(f"the sums that {listed(absurd)} sent for normalization cannot be right, and are left out")
    met = frozenset(name for name, count in zip(data.class_names, totals[SAMPLES], strict=False) if count)
    return Proposal(values=values, notes=tuple(notes), remarks=remarks, classes=met)


def for_target(job: Job, model: Tensors, mean: Array, std: Array) -> Tensors:
    if job.data.task != "regression":
        return {}
    inherited = model[TARGET_MEAN].item() != 0 or model[TARGET_STD].item() != 1
    # Weights that expect raw values give raw answers.
    scaled = not inherited and (job.data.normalize or not job.model.weights)
    return {BASELINE: mean} | ({TARGET_MEAN: mean, TARGET_STD: std} if scaled else {})


def _woken(data: Data, model: Tensors, used: Array, scale: Tensors) -> Tensors:
    """An input that earlier runs held at zero is used from the first that can learn from it, on that run's scale."""
    new = np.flatnonzero((used & (model[USED] == 0))[: len(data.channels)])
    channels, values = np.isin(np.arange(data.sample_shape[0]), new), {USED: (model[USED] > 0) | used}
    for name, value in scale.items() if data.normalize else ():
        values[name] = np.where(channels.repeat(len(value) // len(channels)).reshape(value.shape), value, model[name])
    return values


def _mean_and_std(moments: Array) -> tuple[Array, Array]:
    """From counts, sums and squares. Both are 0 where there is no value, and the second for a constant."""
    mean, squares = moments[1:] / np.maximum(moments[0], 1)
    std = np.sqrt(np.maximum(squares - mean**2, 0))
    return mean, np.where(std > RESOLUTION * np.abs(mean), std, 0)


def _used(data: Data, totals: Tensors, spread: Array) -> Array:
    numbers = len(data.channels)
    present, kept = totals[PRESENT][:numbers], totals[MOMENTS][0, :numbers]
    varies, has_gaps = (spread[:numbers] > 0) | (kept < present), (present > 0) & (present < totals[SAMPLES].sum())
    return np.concatenate([varies, has_gaps, totals.get(CATEGORIES, np.zeros(0)) > 0]).astype(np.float32)


def _notes(job: Job, totals: Tensors) -> list[str]:
    data = job.data
    counts = zip(data.class_names, totals[SAMPLES], strict=False)
    notes = [f'no training device has samples of "{name}"' for name, count in counts if not count]
    if not data.features or not data.normalize:
        return notes
    names = np.array([*data.features, *[data.label] * (data.task == "regression")])
    if absent := names[totals[PRESENT] == 0].tolist():
        notes.append(f"no training device has ten values of {listed(absent)}, so the model cannot learn from that")
    far = totals[MOMENTS][0] < totals[PRESENT]
    far[len(data.channels) : len(data.features)] = False
    if far.any() and not job.model.mel_bands:
        notes.append(
            f"a few values of {listed(names[far].tolist(), 20)} lie over {OUTLIER} deviations from their "
            "device's mean; they may be glitches, and the model sees them clipped"
        )
    return notes
