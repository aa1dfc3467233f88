"""One model of a run, as the record and the blobs of an ordinary run."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from fedge_coordinator.records import RunState
from fedge_core.errors import FedgeError, nearest
from fedge_core.plan import BACKBONE

T = TypeVar("T")

Part = tuple[RunState, dict[str, bytes]]


def stored_as(model: str, blobs: Mapping[str, T]) -> dict[str, T]:
    """A model's blobs, by the names that they have in its run. All models have the same backbone."""
    return {name if name.startswith(BACKBONE) else _prefix(model) + name: data for name, data in blobs.items()}


def blobs_of(model: str, blobs: Mapping[str, bytes]) -> dict[str, bytes]:
    prefix = _prefix(model)
    return {name.removeprefix(prefix): data for name, data in blobs.items() if name.startswith((prefix, BACKBONE))}


def state_of(model: str, whole: RunState) -> RunState:
    """It shares its members' records with the whole run."""
    if model not in whole.models:
        hint = nearest(model, whole.models) if whole.models else "it has only one, which needs no name"
        raise FedgeError(f'run {whole.number} has no model "{model}"; {hint}')
    members = {name: member for name, member in whole.members.items() if member.model == model}
    return replace(whole.models[model], number=whole.number, members=members)


def in_use(whole: RunState) -> list[str]:
    """The run's models, but for clusters that no training device has chosen."""
    trains = whole.job.trains
    chosen = {member.model for name, member in whole.members.items() if trains(name, member.domain)}
    return [name for name in whole.models if name in chosen or whole.job.models] or list(whole.models)


def usual_models(whole: RunState) -> tuple[dict[str, str], str]:
    """The model that most training devices have, in each domain and in all: for a device that cannot choose."""
    trainers = [member for name, member in whole.members.items() if whole.job.trains(name, member.domain)]
    counts = Counter((member.domain, member.model) for member in trainers if member.model)
    sizes = Counter(member.model for member in trainers or whole.members.values())
    rising = sorted(counts, key=lambda pair: (counts[pair], sizes[pair[1]], pair[1]))
    return dict(rising), max(sorted(whole.models), key=sizes.__getitem__)


def parts_of(whole: RunState, blobs: dict[str, bytes], model: str | None = None) -> dict[str, Part]:
    """The model of that name, or all that are in use. The one model of an ordinary run has an empty name."""
    if not whole.models and model is None:
        return {"": (whole, blobs)}
    if model in whole.models and model not in in_use(whole):
        raise FedgeError(f"no device of run {whole.number} has chosen model {model}; {nearest('', in_use(whole))}")
    names = in_use(whole) if model is None else [model]
    return {name: (_titled(name, state_of(name, whole)), blobs_of(name, blobs)) for name in names}


def _titled(model: str, part: RunState) -> RunState:
    """For its exported file and its card."""
    return replace(part, job=replace(part.job, name=f"{part.job.name}, model {model}"))


def _prefix(model: str) -> str:
    return f"of/{model}/"
