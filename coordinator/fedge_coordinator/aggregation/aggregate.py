"""Adds up a plan's uploads as they arrive, so memory does not grow with the number of devices.

A small board may send only some tensors, or only their corners. Each element's mean is over the devices that sent it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import numpy as np

from fedge_coordinator.aggregation.contribution import Addend, Contribution, Elements, Product
from fedge_core.codec import decode_pieces
from fedge_core.errors import PeerError
from fedge_core.messages import MAX_SAMPLES
from fedge_core.pieces import Factors, Grid, Piece, Whole, term, unit
from fedge_core.plan import MIN_SAMPLES, PlanName, Program, Split, Upload, corner
from fedge_core.reduce import NarrowSum, WideSum
from fedge_core.tensors import Array, Tensors, nbytes

WEIGHT_UNIT = 2**16  # weights are added up as whole numbers, so that their sum ignores order too


class BlewUp(PeerError):
    """An update is well formed, and its numbers are not finite or too large."""


@dataclass(frozen=True)
class Terms:
    """On which a device's uploads count. Sums of samples count as they are, unless the device has too many."""

    program: Program  # the variant that it ran
    base: Tensors  # the model that it started from
    weight: float = 1.0  # times its samples, in a mean
    stretch: float = 1.0  # times its update, in a mean
    most: int = MAX_SAMPLES  # training samples that it can count for


@dataclass
class _Share:
    """Of a tensor, from the devices that sent it in one shape."""

    sum: NarrowSum | WideSum
    weight: int = 0


class Aggregate:
    def __init__(self, program: Program, plan: PlanName, model: Tensors, cohort: int) -> None:
        self.plan, self.model = program.plans[plan], model
        self.samples: dict[Split, int] = {}
        self.layout = self.plan.upload_layout(program.layout)
        self._name = plan
        self._plain = Terms(program, model)
        self._cohort = cohort
        self._shares: dict[str, dict[tuple[int, ...], _Share]] = {name: {} for name in self.layout}

    @property
    def limit(self) -> int:
        """No honest result is longer, in bytes."""
        return 2 * sum(map(nbytes, self.layout.values())) + (64 << 10)

    def read(self, samples: Mapping[Split, int], data: bytes, terms: Terms | None = None) -> Contribution:
        """Raises `PeerError` if the uploads are unusable. Nothing changes until they are counted."""
        terms = terms or self._plain
        plan = terms.program.plans[self._name]
        layout = plan.upload_layout(terms.program.layout)
        pieces, read = decode_pieces(data, layout), Contribution(terms.weight)
        for upload in plan.uploads:
            claimed, piece = samples.get(upload.over, 0), pieces.get(upload.tensor)
            if (upload.over == "validation" and not claimed) or (upload.privacy == "sample" and piece is None):
                continue
            if not MIN_SAMPLES <= claimed <= MAX_SAMPLES:
                raise PeerError(f"it claims {claimed} samples, where {MIN_SAMPLES} to {MAX_SAMPLES:,} are possible")
            count = read.samples[upload.over] = min(claimed, terms.most) if upload.over == "train" else claimed
            stretch, weight = count / claimed, 1.0
            if upload.reduce == "mean":
                stretch, weight = terms.stretch if upload.privacy == "update" else 1.0, count * terms.weight
            elif upload.privacy == "aggregate" and isinstance(piece, Whole):
                read.own[upload.tensor] = piece.values
            change = self._change(upload, piece, terms.base)
            # Each device gets an equal share of the range, so that whether it is refused does not depend on order.
            if not change.largest * stretch * weight * self._cohort < _kind(upload).RANGE:
                raise BlewUp(f"the numbers blew up ({upload.tensor} is not finite, or too large to add up)")
            read.addends.append(Addend(upload, layout[upload.tensor], change, stretch, weight))
        return read

    def count(self, contribution: Contribution, cuts: Mapping[str, float]) -> None:
        """`cuts` has a factor for each group of uploads that is to be shortened."""
        for addend in contribution.addends:
            upload, shares = addend.upload, self._shares[addend.upload.tensor]
            if not (share := shares.get(addend.spec.shape)):
                share = shares[addend.spec.shape] = _Share(_kind(upload)(addend.spec.size))
            addend.change.add_to(share.sum, addend.weight * addend.scale(cuts))
            share.weight += ceil(contribution.samples[upload.over] * contribution.weight * WEIGHT_UNIT)
        for split, count in contribution.samples.items():
            self.samples[split] = self.samples.get(split, 0) + count

    def totals(self, over: Split | None = None) -> Tensors:
        """Of every upload or those over one split, if any device had samples there. What none sent is zero."""
        return {
            upload.tensor: self._total(upload)
            for upload in self.plan.uploads
            if over in (None, upload.over) and self.samples.get(upload.over)
        }

    def _total(self, upload: Upload) -> Array:
        whole, shares, mean = self.layout[upload.tensor].shape, self._shares[upload.tensor], upload.reduce == "mean"
        if shares.keys() == {whole}:
            return shares[whole].sum.total(shares[whole].weight / WEIGHT_UNIT if mean else 1).reshape(whole)
        total, weights = np.zeros(whole, np.float32 if upload.privacy == "update" else np.float64), np.zeros(whole)
        for shape in sorted(shares):  # a fixed order, as these additions are rounded
            total[corner(shape)] += shares[shape].sum.total(1).reshape(shape)
            weights[corner(shape)] += shares[shape].weight / WEIGHT_UNIT
        return np.divide(total, weights, out=total, where=weights > 0) if mean else total

    def _change(self, upload: Upload, piece: Piece | None, base: Tensors) -> Elements | Product:
        name = upload.tensor
        with np.errstate(all="ignore"):
            if isinstance(piece, Factors) and upload.privacy == "update":
                return Product(piece.left * (piece.step * piece.weights[:, None].astype(np.float64)), piece.right)
            if isinstance(piece, Grid):
                values, at = term(piece, unit(name, upload.coding, base))
            elif isinstance(piece, Whole):
                kind = np.float32 if upload.privacy == "update" else np.float64
                start = base[name][corner(piece.values.shape)] if name in base else 0
                values, at = np.subtract(piece.values, start, dtype=kind).ravel(), slice(None)
            else:
                raise PeerError(f"{name} is missing from its update")
            if upload.privacy == "aggregate" and base is not self._plain.base and name in base:
                # A late statistic counts as the value that it reached, not as a change to one that has moved on.
                rebased = np.subtract(base[name], self._plain.base[name], dtype=np.float64).ravel()
                rebased[at] += values
                values, at = rebased, slice(None)
        return Elements(values, at)


def _kind(upload: Upload) -> type[NarrowSum | WideSum]:
    return NarrowSum if upload.privacy == "update" else WideSum
