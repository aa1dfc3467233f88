"""The one way out: whatever a plan derived from the device's data passes through `release`, or stays."""

from collections.abc import Mapping

import numpy as np

from fedge_core.codec import encode_pieces
from fedge_core.codings import Exact
from fedge_core.pieces import Piece, Whole
from fedge_core.plan import MIN_SAMPLES, Plan, Split
from fedge_core.quantize import quantize
from fedge_core.tensors import Layout, Tensors


class Diverged(Exception):
    """A tensor holds NaN or infinity."""


def release(
    plan: Plan, layout: Layout, values: Tensors, samples: Mapping[Split, int], model: Tensors, residuals: Tensors
) -> tuple[bytes, Tensors]:
    """The bytes to send for a plan's uploads, and the residuals to keep if they count."""
    whole: dict[str, Piece] = {}
    changes = {}
    for upload in plan.uploads:
        name, value = upload.tensor, values[upload.tensor]
        if samples[upload.over] < MIN_SAMPLES:
            continue
        if not np.isfinite(value).all():
            raise Diverged(name)
        if isinstance(upload.coding, Exact):
            whole[name] = Whole(value)
        else:
            changes[name] = value - model[name] if name in model else value
    rounded, left = quantize(changes, {upload.tensor: upload.coding for upload in plan.uploads}, model, residuals)
    return encode_pieces(whole | rounded, plan.upload_layout(layout)), left
