"""Which of a run's scores are shown, under what titles, and which way each is better."""

from msgspec import Struct

from fedge_coordinator.records import RunState
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.tasks import TASKS, is_own, metric

MOST_OWN = 10


class Measure(Struct, frozen=True):
    title: str
    share: bool  # as in the table of metrics

    @classmethod
    def of(cls, name: str) -> "Measure":
        way, _, rest = name.partition("_")
        if way in (PERSONAL, ADAPTED) and rest:
            return cls(f"{way} {metric(rest).title}", metric(rest).share)
        return cls(metric(name).title, metric(name).share)


def measures_of(state: RunState) -> dict[str, Measure]:
    """The task's metrics, the user's own and the loss; then the headline of the models that boards fit themselves."""
    kind = TASKS[state.job.data.task]
    found = {name: None for score in (state.validation, state.holdout) if score for name in score.metrics}
    own = [name for name in found if is_own(name) and not name.startswith((f"{PERSONAL}_", f"{ADAPTED}_"))]
    fitted = [name for way in (PERSONAL, ADAPTED) if (name := f"{way}_{kind.headline}") in found]
    return {name: Measure.of(name) for name in (*kind.metrics, *own[:MOST_OWN], "loss", *fitted)}
