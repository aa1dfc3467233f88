"""What a job for anomaly detection cannot have. Its model is fitted from sums, and takes no steps."""

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.job.model import DETECTOR
from fedge_core.job.own_method import entries


def require(job: Job) -> None:
    model, ours = job.model, job.data.task == "anomaly"
    if not ours and DETECTOR in (model.name, *entries(job.training.method or "")):
        raise JobError(f'"{DETECTOR}" finds anomalies, and needs data.task = "anomaly"')
    refusals = {
        "privacy.epsilon": (job.privacy.epsilon, "it sends sums and counts of scores, which the noise does not cover"),
        "aggregation.rule": (job.aggregation.robust, "it sends sums, on which no rule can vote"),
        "model.name": (model.name not in ("auto", DETECTOR), f'its model is "{DETECTOR}"'),
        "training.method": (job.training.method not in (None, "default", DETECTOR), f'its method is "{DETECTOR}"'),
        "model.unfreeze": (model.unfreeze, "it takes no training steps"),
        "data.optional": (job.data.optional, "a channel that is missing looks like a fault"),
        "continual.new_samples": (job.continual.stands, "cycle by cycle, it would learn a slow fault as normal"),
        "clusters.count": (job.clusters.count > 1, "its one model has a Gaussian for each way of running"),
        "[models]": (job.models, "it has one model"),
        "model.narrower": (model.narrower, "every device adds to the same sums"),
    }
    for key, (chosen, why) in refusals.items():
        if ours and chosen:
            raise JobError(f'{key} cannot go with data.task = "anomaly": {why}; leave {key} out')
    if ours and job.data.kind == "images" and not model.backbone:
        raise JobError('data.task = "anomaly" needs model.backbone for images, such as "facebook/dinov2-small"')
