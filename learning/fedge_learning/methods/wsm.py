"""Re-weighted softmax cross-entropy (Legate et al., 2023), for devices that have classes in different proportions.

The loss is log(sum over c of b_c exp(f_c)) - f_y, where b_c is class c's share of the device's samples. So a device
does not teach the model to forget the classes that it lacks. Up to a constant, that is the cross-entropy of f + log b.
"""

from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.job import Job, Section
from fedge_learning.method import Hooks, Method, State, needs_classes
from fedge_learning.network import Named, Network
from fedge_learning.routine import summed

COUNTS = "local/wsm/counts"
ABSENT = -1e4  # stands for log 0, which would make the loss NaN


class Settings(Section, frozen=True):
    # Samples added to each class's count; the paper has none.
    smoothing: Annotated[float, Meta(ge=0, le=1e9)] = 1.0


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    def count(tensors: Named) -> dict[str, Tensor]:
        return {COUNTS: (network.task.targets(tensors) * tensors["batch/mask"][:, None]).sum(0)}

    def adjust(tensors: State, scores: Tensor) -> Tensor:
        # The correction would explain all of a device that has only one class, and leave it nothing to teach.
        several = (tensors[COUNTS] > 0).sum() > 1
        return scores + several * (tensors[COUNTS] + tensors["hyper/wsm"]).log().clamp(min=ABSENT)

    counts = {COUNTS: torch.zeros(network.task.outputs)}
    return Hooks(before=summed("wsm_count", count, counts, "train").unsent, adjust=adjust)


WSM = Method(
    "wsm",
    Settings,
    device,
    hyper=lambda job, settings, round: {"wsm": settings.smoothing},
    grid={"methods.wsm.smoothing": (1, 0, 10)},
    obstacle=needs_classes,
)
