"""What chance would score, in a task that has no formula for it."""

from collections.abc import Callable

import numpy as np

from fedge_agent.data.samples import Targets
from fedge_agent.prediction import Errors


def shuffled_errors(
    errors: Callable[[Targets, Targets], Errors], answers: Targets, truths: Targets, times: int
) -> Errors:
    """Each sample's mean error, when the answers are dealt out at random so many times."""
    random = np.random.default_rng(0)
    return np.asarray(np.mean([errors(random.permutation(answers), truths) for _ in range(times)], axis=0))
