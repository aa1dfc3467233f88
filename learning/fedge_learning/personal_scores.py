"""What a run's last score adds if boards fit releases for themselves: the same score, of the model that each makes.

Training devices fine-tune, and score on their validation data. Held-out ones adapt without reading a label.
"""

from torch import Tensor

from fedge_core.job import Job
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.plan import LOCAL, Split
from fedge_core.tensors import Tensors
from fedge_learning.fitting import ways_of
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, summed
from fedge_learning.tasks import Task, own

SPLITS: dict[str, Split] = {PERSONAL: "validation", ADAPTED: "all"}


def device(network: Network, job: Job, kind: str, *, fits: bool) -> Routine:
    """A board that is too small for the job's own steps does not fit, and scores the global model again."""
    if not (way := next((way for way in ways_of(network, job) if way.scored == kind), None)):
        return Routine()

    def score(tensors: Named) -> dict[str, Tensor]:
        outputs, _ = network(tensors, tensors["batch/x"], train=False)
        return {_name(kind, name): value for name, value in network.task.score(tensors, outputs).items()}

    sums = {_name(kind, name): value for name, value in network.task.sums().items()}
    fitting = way.routine.staged(unlabelled=way.unlabelled) if fits else Routine()
    return (fitting + summed(f"score_{kind}", score, sums, SPLITS[kind])).staged(first_round=job.training.rounds)


def metrics(task: Task, totals: Tensors) -> dict[str, float]:
    """Such as `personal_accuracy`."""
    found: dict[str, float] = {}
    for kind in SPLITS:
        start = _name(kind, "")
        sums = {LOCAL + name.removeprefix(start): value for name, value in totals.items() if name.startswith(start)}
        found |= {f"{kind}_{name}": value for name, value in (own.metrics(task, sums) if sums else {}).items()}
    return found


def _name(kind: str, name: str) -> str:
    return f"{LOCAL}{kind}/{name.removeprefix(LOCAL)}"
