"""Jobs whose labels say where things are in an image: the defaults that they change, and the choices they refuse."""

from typing import Any

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.job.privacy import Privacy
from fedge_core.tasks import TASKS

# Each image teaches much and a device has few, so many small steps do best. With no norm layers, those need Adam.
DEFAULTS: dict[str, dict[str, Any]] = {
    "segmentation": {"training.batch_size": 8, "training.optimizer": "adamw"},
    "detection": {"training.batch_size": 4, "training.optimizer": "adamw"},
}


def defaults(task: object, privacy: Privacy) -> dict[str, Any]:
    """By key. Noise on each step calls for large batches, and has a recipe of its own."""
    return {} if privacy.per_sample else DEFAULTS.get(str(task), {})


def require(job: Job) -> None:
    refusals = {
        "model.backbone": (job.model.backbone, "a backbone's features tell what is in an image, and not where"),
        "data.unlabelled": (job.data.unlabelled, "no method learns it from images that have no label file"),
    }
    for key, (chosen, why) in refusals.items():
        if chosen and TASKS[job.data.task].placed:
            raise JobError(f'{key} cannot go with data.task = "{job.data.task}": {why}; leave {key} out')
