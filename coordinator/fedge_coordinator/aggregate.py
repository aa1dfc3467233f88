"""Adds up a plan's uploads as they arrive, so memory does not grow with the number of devices."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from fedge_core.codec import decode_pieces
from fedge_core.errors import PeerError
from fedge_core.pieces import Factors, Grid, Piece, Whole, term, unit
from fedge_core.plan import MIN_SAMPLES, Plan, Split, Upload
from fedge_core.reduce import NarrowSum, WideSum, product_bound
from fedge_core.tensors import Layout, Tensors, nbytes


class Aggregate:
    def __init__(self, plan: Plan, layout: Layout, model: Tensors, cohort: int) -> None:
        self.plan = plan
        self.samples: dict[Split, int] = {}
        self._layout = plan.upload_layout(layout)
        self._model = model
        self._cohort = cohort
        self._sums = {
            upload.tensor: (NarrowSum if upload.privacy == "update" else WideSum)(layout[upload.tensor].size)
            for upload in plan.uploads
        }

    @property
    def limit(self) -> int:
        """No honest result is longer, in bytes."""
        return 2 * sum(map(nbytes, self._layout.values())) + (64 << 10)

    def add(self, samples: Mapping[Split, int], data: bytes) -> None:
        """All of a device's uploads count, or none: a `PeerError` leaves the sums as they were."""
        pieces = decode_pieces(data, self._layout)
        additions = []
        for upload in self.plan.uploads:
            count = samples.get(upload.over, 0)
            if upload.over == "validation" and not count:
                continue
            if count < MIN_SAMPLES:
                raise PeerError(f"it claims {count} samples, and at least {MIN_SAMPLES} are needed")
            weight = count if upload.reduce == "mean" else 1
            largest, add = self._addition(upload, pieces.get(upload.tensor), weight)
            # Each device gets an equal share of the range, so that whether it is refused does not depend on order.
            if not largest * weight * self._cohort < self._sums[upload.tensor].RANGE:
                raise PeerError(f"the numbers blew up ({upload.tensor} is not finite, or too large to add up)")
            additions.append(add)
        for add in additions:
            add()
        for split in {upload.over for upload in self.plan.uploads} & samples.keys():
            self.samples[split] = self.samples.get(split, 0) + samples[split]

    def totals(self, over: Split | None = None) -> Tensors:
        """Of every upload or those over one split, leaving out any that no device sent."""
        return {
            upload.tensor: self._sums[upload.tensor]
            .total(count if upload.reduce == "mean" else 1)
            .reshape(self._layout[upload.tensor].shape)
            for upload in self.plan.uploads
            if over in (None, upload.over) and (count := self.samples.get(upload.over))
        }

    def _addition(self, upload: Upload, piece: Piece | None, weight: int) -> tuple[float, Callable[[], None]]:
        """A bound on a piece's values, and the call that adds it to its sum."""
        name, total = upload.tensor, self._sums[upload.tensor]
        if isinstance(piece, Factors) and isinstance(total, NarrowSum):
            left = piece.left * (piece.step * piece.weights[:, None].astype(np.float64))
            return product_bound(left, piece.right), partial(total.add_product, left, piece.right, weight)
        with np.errstate(all="ignore"):
            if isinstance(piece, Grid):
                values, at = term(piece, unit(name, upload.coding, self._model))
            elif isinstance(piece, Whole):
                kind = np.float32 if upload.privacy == "update" else np.float64
                values, at = np.subtract(piece.values, self._model.get(name, 0), dtype=kind).ravel(), slice(None)
            else:
                raise PeerError(f"{name} is missing from its update")
        largest = max(-float(values.min(initial=0)), float(values.max(initial=0)))
        return largest, partial(total.add, values, weight, at)
