"""A round's steps, where some methods take part only for a period of the run.

Each period has graphs of its own, so a method costs nothing outside its rounds.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from msgspec.structs import replace as changed

from fedge_core.job import Job
from fedge_core.plan import PAIRED, UNMET
from fedge_learning.method import Hooks
from fedge_learning.network import Network
from fedge_learning.routine import Routine
from fedge_learning.step import steps


def steps_by_period(network: Network, job: Job, hooks: Sequence[Hooks], parts: int) -> Routine:
    firsts = sorted(
        {0, *(each.first_round for each in hooks), *(each.last_round + 1 for each in hooks if each.last_round)}
    )
    firsts = [first for first in firsts if first != 1 and first <= job.training.rounds]
    routine = Routine()
    for first, following in zip(firsts, [*firsts[1:], None], strict=True):
        round = max(first, 1)
        active = [each for each in hooks if each.first_round <= round <= (each.last_round or round)]
        routine += _during(steps(network, job.training, active, parts), first, following and following - 1)
    if not job.data.unlabelled:
        return routine
    batch = network.front.examples(network.tensors(), job.training.batch_size, torch.Generator().manual_seed(1))
    return routine.staged(paired=True) + Routine(tensors={PAIRED: batch, UNMET: torch.ones(len(batch))})


def _during(routine: Routine, first: int, last: int | None) -> Routine:
    """The last period's graphs keep their names."""
    end = f"_to_{last}" if last else ""
    stages = tuple(
        changed(each, graph=each.graph + end, then=each.then and each.then + end, first_round=first, last_round=last)
        for each in routine.stages
    )
    return replace(routine, functions={name + end: each for name, each in routine.functions.items()}, stages=stages)
