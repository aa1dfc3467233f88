"""The one way out: whatever a plan derived from the device's data passes through `let_out`, or stays."""

from collections.abc import Mapping
from math import inf

import numpy as np

from fedge_agent import clipping
from fedge_core.codec import encode_pieces
from fedge_core.codings import Exact
from fedge_core.errors import FedgeError
from fedge_core.learner import CLIPPED, LENGTH
from fedge_core.masking.contents import Contents
from fedge_core.pieces import Piece, Whole
from fedge_core.plan import MIN_SAMPLES, Plan, Program, Split
from fedge_core.quantize import quantize
from fedge_core.tensors import Tensors

ATTEMPTS = 20  # at fitting an update into its byte budget
FURTHEST = 30  # times its bound, either way, that an update is said to be


class Diverged(Exception):
    """A tensor holds NaN or infinity."""


def let_out(
    program: Program,
    plan: Plan,
    values: Tensors,
    samples: Mapping[Split, int],
    model: Tensors,
    residuals: Tensors,
    random: np.random.Generator,
    wish: int | None = None,
    *,
    consent: bool = False,
    bound: float | None = None,
    contents: Contents | None = None,
) -> tuple[bytes, Tensors]:
    """The bytes to send for a plan's uploads, and the residuals to keep if they count.

    They must keep to the job's budget, and keep to `wish` as far as they can. `values` and `residuals` are
    emptied on the way, so that each tensor's memory is free as soon as it has been used.

    What belongs to a single sample stays behind, residual and all, without the `consent` of the board's owner.

    The `bound` holds for the update as it is sent: with its residual added, and after rounding.

    With `contents`, the bytes are the input to a masked sum. They are still plain, and are not for sending.
    """
    whole: dict[str, Whole] = {}
    changes = {}
    for upload in plan.uploads:
        name, value = upload.tensor, values.pop(upload.tensor)
        if samples[upload.over] < MIN_SAMPLES or (upload.privacy == "sample" and not consent):
            continue
        if not np.isfinite(value).all():
            raise Diverged(name)
        if isinstance(upload.coding, Exact) and not (bound and upload.privacy == "update"):
            whole[name] = Whole(value)
        else:
            changes[name] = value - model.get(name, np.float32(0))
            if name in residuals:
                changes[name] += residuals.pop(name)

    codings, share = {upload.tensor: upload.coding for upload in plan.uploads}, 1.0
    bounded = [upload.tensor for upload in plan.uploads if upload.privacy == "update" and upload.tensor in changes]
    if bound:
        bounded = contents.sketched if contents else bounded
        if LENGTH in whole:
            times = clipping.norm(changes[name] for name in bounded) / bound
            whole[LENGTH] = Whole(np.log(np.full(1, times, np.float32).clip(1 / FURTHEST, FURTHEST)))
        clipped = clipping.clip(changes, bounded, bound)
        if CLIPPED in whole:
            whole[CLIPPED] = Whole(np.full(1, clipped, np.float32))
    if contents:
        changes |= _changes(whole, model)
        try:
            vector, left = contents.encode(changes, samples, model)
        except OverflowError as tensor:
            raise Diverged(tensor) from None
        return vector.dump(), left
    if bound:
        for name in bounded:
            if isinstance(codings[name], Exact):
                whole[name] = Whole(changes.pop(name) + model.get(name, np.float32(0)))
    budget = program.job.wire.update_bytes if plan is program.plans.get("train") else None
    aim, last = min(budget or inf, wish or inf), inf
    for _ in range(ATTEMPTS):
        rounded, left = quantize(changes, codings, model, {}, random, share)
        pieces: dict[str, Piece] = {**whole, **rounded}
        if bound:
            pieces |= clipping.within({name: pieces[name] for name in bounded}, model, bound)
        coded = encode_pieces(pieces, plan.upload_layout(program.layout))
        if len(coded) <= aim or 0.9 * last < len(coded) <= (budget or inf):
            return coded, left
        del rounded, pieces, left
        share, last = share * max(0.1, 0.9 * aim / len(coded)), len(coded)
    raise FedgeError(f"an update cannot be made shorter than {len(coded)} bytes; raise wire.update_bytes")


def _changes(whole: Mapping[str, Whole], model: Tensors) -> Tensors:
    """A model's counters are left out: batch norm's would tell the device's steps, and so its samples."""
    return {
        name: piece.values - model.get(name, 0)
        for name, piece in whole.items()
        if name not in model or model[name].dtype.kind == "f"
    }
