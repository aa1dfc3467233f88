"""The split into training and validation. It goes by time, because overlapping windows leak across a random one."""

import numpy as np

from fedge_agent.data.samples import Samples

FEWEST_TO_SPLIT = 5


def split(samples: Samples, share: float, span: int) -> tuple[Samples, Samples]:
    """Training samples, and the last `share` of each class. Each sample covers `span` positions from its own."""
    train = np.ones(len(samples), bool)
    validation = np.zeros(len(samples), bool)
    for label in np.flatnonzero(np.bincount(samples.labels) >= FEWEST_TO_SPLIT):
        members = np.flatnonzero(samples.labels == label)
        cut = len(members) - int(len(members) * share + 0.5)
        if cut == len(members):
            continue
        starts = samples.positions[members]
        clear = int(np.searchsorted(starts, starts[cut] - span, side="right"))
        # At a small stride the overlap can swallow most of a class, which validating it is not worth.
        if 2 * clear >= cut:
            train[members[clear:]] = False
            validation[members[cut:]] = True
    return samples.where(train), samples.where(validation)
