"""The first clusters, found from the direction of each device's first update (as Briggs et al., 2020).

From random models, as IFCA starts, most devices choose whichever happens to be best, and kinds that begin together stay
together. Updates that all start from one model differ by kind, and cost nothing more to look at.
"""

from collections.abc import Mapping

import numpy as np

from fedge_coordinator.aggregation.contribution import WEIGHTS, Contribution
from fedge_coordinator.records import Device
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.pacing import Timetable
from fedge_coordinator.several.strand import Strand
from fedge_core.messages import Hello, Result
from fedge_core.tensors import Array, generator

WIDTH = 8192  # of a sketch, whose cosines are then right to about 0.01
EACH, MOST = 16, 1000  # devices that the first round asks for each cluster, at least; and whose updates are looked at


class Trunk(Strand):
    """The one model that a run has until its clusters are found."""

    sketches: dict[str, Array]

    def accept(self, name: str, result: Result, uploads: bytes, now: float) -> None:
        assignment = self.assignments.held[name]
        super().accept(name, result, uploads, now)
        if self._is_founding and name in self._updates.answers and name in self._looked_at and _is_whole(assignment):
            self.sketches[name] = sketch(self._updates.aggregate("train").read(result.samples, uploads))

    @property
    def _is_founding(self) -> bool:
        return (self.state.phase.kind, self.state.phase.round) == ("train", 1) and len(self._whole.models) == 1

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        """A kind whose boards are all slow must not miss this round."""
        job = self._whole.job
        if self._is_founding and self.cleared:
            cohort = job.training.devices_per_round
            self.take(cohort and max(cohort, EACH * job.clusters.count), 1 if job.training.buffer else None)
        super()._open(now, devices, online)
        if self._is_founding and self._timetable:
            cohort_names = sorted(self.state.phase.cohort)
            self._looked_at = set(cohort_names[:: -(-len(cohort_names) // MOST) or 1])
            self._timetable, self._reserve, self.sketches = Timetable(job.training.deadline), {}, {}

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        founding = self._is_founding
        super()._close(checkpoint, devices)
        for name in list(self.assignments.held) if founding else ():  # a late update would go to any of the clusters
            self.assignments.end(name)


def _is_whole(assignment: Assignment) -> bool:
    return bool(assignment.variant and not assignment.variant.program.form.partial)


def sketch(update: Contribution) -> Array:
    """A count sketch (Charikar et al., 2002) of the change in the weights."""
    total = np.zeros(WIDTH)
    for addend in update.addends:
        if addend.group == WEIGHTS:
            slots = generator("sketch", addend.upload.tensor).integers(2 * WIDTH, size=addend.spec.size, dtype=np.int32)
            signed = np.bincount(slots, addend.change.dense(addend.spec.size), 2 * WIDTH)
            total += signed[:WIDTH] - signed[WIDTH:]
    return total.astype(np.float32)


def grouped(sketches: Mapping[str, Array], count: int) -> list[list[str]]:
    """Into so many groups, or fewer, in the order of their first names: Ward's, along the main axes of the updates."""
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to load, and needed once

    if len(names := sorted(sketches)) < 2:
        return [names]
    rows = _directions(np.array([sketches[name] for name in names], np.float64))
    rows = _directions(rows - rows.mean(0))
    spreads, axes = np.linalg.eigh(rows @ rows.T)
    places = axes[:, -count:] * np.sqrt(spreads[-count:].clip(0))
    groups: dict[int, list[str]] = {}
    for name, label in zip(names, fcluster(linkage(places, "ward"), count, "maxclust"), strict=True):
        groups.setdefault(label, []).append(name)
    return list(groups.values())


def _directions(rows: Array) -> Array:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))
