"""One device's uploads, decoded and checked, and yet to be added to a phase's sums."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import sqrt

import numpy as np

from fedge_core.plan import Spec, Split, Upload
from fedge_core.reduce import NarrowSum, WideSum, product_bound
from fedge_core.tensors import Array, Tensors

WEIGHTS = "update model"  # the group of the model's trained tensors


@dataclass(frozen=True)
class Elements:
    """A change of `values` at the flat positions `at`."""

    values: Array
    at: Array | slice

    @property
    def largest(self) -> float:
        return max(-float(self.values.min(initial=0)), float(self.values.max(initial=0)))

    @property
    def square(self) -> float:
        return float(self.values @ self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + getattr(self.at, "nbytes", 0)

    def add_to(self, total: NarrowSum | WideSum, weight: float) -> None:
        total.add(self.values, weight, self.at)

    def dense(self, size: int) -> Array:
        values = np.zeros(size, self.values.dtype)
        values[self.at] = self.values
        return values


@dataclass(frozen=True)
class Product:
    """A change of left' right, where `right` holds whole numbers."""

    left: Array
    right: Array

    @property
    def largest(self) -> float:
        return product_bound(self.left, self.right)

    @property
    def square(self) -> float:
        right = self.right.astype(np.float64)
        return max(0.0, float(np.vdot(self.left @ self.left.T, right @ right.T)))

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def add_to(self, total: NarrowSum | WideSum, weight: float) -> None:
        assert isinstance(total, NarrowSum)
        total.add_product(self.left, self.right, weight)

    def dense(self, size: int) -> Array:
        return np.asarray(self.left.T @ self.right, np.float32).reshape(size)


@dataclass(frozen=True)
class Addend:
    upload: Upload
    spec: Spec  # in which it was sent
    change: Elements | Product
    stretch: float  # what the change is multiplied by
    weight: float  # in a mean; 1 in a sum

    @property
    def group(self) -> str:
        """Uploads of one kind are measured, and shortened, together."""
        kind: str = self.upload.privacy if self.spec.dtype.startswith("float") else "counter"
        kind = kind if self.upload.reduce == "mean" else "sum"
        return f"{kind} {self.upload.tensor.rpartition('/')[0] or self.upload.tensor}"

    def scale(self, cuts: Mapping[str, float]) -> float:
        """Weights are cut short. Anything else is dropped: even a short step the wrong way can ruin a variance."""
        if self.group not in cuts:
            return self.stretch
        return self.stretch * cuts[WEIGHTS] if self.group == WEIGHTS else 0.0


@dataclass
class Contribution:
    weight: float  # of each of its samples, in a mean
    samples: dict[Split, int] = field(default_factory=dict)  # that it counts for
    addends: list[Addend] = field(default_factory=list)
    own: Tensors = field(default_factory=dict)  # its sums

    @property
    def nbytes(self) -> int:
        return sum(addend.change.nbytes for addend in self.addends)

    def norms(self) -> dict[str, float]:
        """Of each group that came of training."""
        squares = defaultdict[str, float](float)
        for addend in self.addends:
            if addend.upload.over == "train":
                squares[addend.group] += addend.change.square * addend.stretch**2
        return {group: sqrt(square) for group, square in squares.items()}
