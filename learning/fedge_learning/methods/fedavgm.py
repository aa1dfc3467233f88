"""FedAvgM (Hsu et al., 2019): the coordinator keeps a velocity, v = b v + mean change, and steps by that.

In Nesterov's form it steps by b v + mean change, which overshoots less. That suits devices that train with Adam, as in
DiLoCo (Douillard et al., 2023).
"""

from dataclasses import replace

from fedge_core.job import Job, Section
from fedge_core.learner import Proposal, Tally
from fedge_learning.method import SERVER_OPTIMIZER, Method


class Settings(Section, frozen=True):
    nesterov: bool | None = None


def momentum_of(job: Job, tally: Tally) -> float:
    """Late updates push the way that the model has gone since, as momentum does (Mitliagkas et al., 2016)."""
    return (job.training.server_momentum or 0) / max(1, 0.5 + tally.lag)


def settle(job: Job, settings: Settings) -> Settings:
    return Settings(nesterov=job.data.task == "detection") if settings.nesterov is None else settings


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    if not settings.nesterov:
        return proposal
    rate, momentum = job.training.server_lr or 1, momentum_of(job, tally)
    ahead = {
        name: rate * (momentum * v + tally.totals[name])
        for name, v in proposal.memory.items()
        if name in proposal.changes
    }
    return replace(proposal, changes={**proposal.changes, **ahead})


FEDAVGM = Method(
    "fedavgm",
    Settings,
    server=server,
    settle=settle,
    defaults={"server_momentum": 0.6},
    grid={"training.server_momentum": (0.6, 0.9, 0.3)},
    roles=(SERVER_OPTIMIZER,),
)
