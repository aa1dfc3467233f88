"""What `fedge status` says of each of a run's models."""

from msgspec import Struct

from fedge_coordinator.records import RunState
from fedge_coordinator.several.parts import in_use, state_of


class ModelStatus(Struct, frozen=True, kw_only=True):
    name: str
    architecture: str
    parameters: int
    devices: int  # that train it
    held_out: int  # devices
    validation: dict[str, float]
    holdout: dict[str, float]
    model_sha256: str


def models_of(whole: RunState) -> list[ModelStatus]:
    return [_model(name, state_of(name, whole)) for name in in_use(whole)]


def weights_exchanged(whole: RunState) -> int:
    """In all the updates that have counted."""
    return sum(whole.models.get(one.model, whole).parameters * one.updates for one in whole.members.values())


def _model(name: str, part: RunState) -> ModelStatus:
    job = part.job
    return ModelStatus(
        name=name,
        architecture=job.model.name.rpartition(":")[2],
        parameters=part.parameters,
        devices=sum(job.trains(device, member.domain) for device, member in part.members.items()),
        held_out=sum(member.domain in job.evaluation.holdout for member in part.members.values()),
        validation=part.validation.metrics if part.validation else {},
        holdout=part.holdout.metrics if part.holdout else {},
        model_sha256=part.model.hex(),
    )
