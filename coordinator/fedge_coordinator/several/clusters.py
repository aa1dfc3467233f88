"""Clustered training (IFCA; Ghosh et al., 2020): each device trains the model that has the lowest loss on its data.

    round 1       one model, for all; then a copy of it for each group that `founding.py` finds
    after 2, 4..  all training devices choose, until hardly any moves; a model that none chose takes half of another's
    any round     a newcomer chooses before it trains
    any score     held-out devices choose among the models that training devices have

A device that has yet to choose belongs to no model.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator.records import Device, RunState
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.several.choice import Choice
from fedge_coordinator.several.founding import Trunk, grouped
from fedge_coordinator.several.parts import stored_as, usual_models
from fedge_coordinator.several.run import Devices, Online, SeveralRun
from fedge_coordinator.several.strand import SHARE, Strand

log = logging.getLogger(__name__)

FIRST = "1"
SETTLED = 0.05  # the share of devices that may move in a choice which is the last


class ClusteredRun(SeveralRun):
    _choice: Choice | None = None
    _everyone = False  # whether all training devices were asked to it

    def _strand(self, name: str, part: RunState, blobs: dict[str, bytes], now: float) -> Strand:
        kind = Trunk if name == FIRST else Strand
        return kind(self.state, part, blobs, self._outfit, self._outfit.learner(part), now)

    def _model_for(self, device: Device) -> str:
        return next(iter(self._strands)) if len(self._strands) == 1 or self.state.phase.kind == "survey" else ""

    def _is_vacant(self, strand: Strand) -> bool:
        return not schedule.trainers(strand.state) and any(schedule.trainers(s.state) for s in self._strands.values())

    def _show(self) -> None:
        super()._show()
        if self._choice:
            self.state.detail = "devices are choosing their models"

    def _pool(self, checkpoint: Checkpoint, devices: Devices) -> None:
        phase, trunk = self.state.phase, self._strands.get(FIRST)
        if (phase.kind, phase.round, len(self._strands)) == ("train", 1, 1) and isinstance(trunk, Trunk):
            first, *others = grouped(trunk.sketches, self.state.job.clusters.count)
            for model, names in zip(self.state.job.clusters.names[1:], others, strict=False):
                self._split(checkpoint, FIRST, model, names)
            for name in trunk.state.members.keys() - first if others else ():
                self._move(name, "")
            trunk.sketches = {}
        super()._pool(checkpoint, devices)

    def _split(self, checkpoint: Checkpoint, source: str, model: str, names: Sequence[str]) -> None:
        """These devices go on with a copy of their model, and so have nothing new to fetch."""
        old = self._strands[source]
        part = msgpack.decode(msgpack.encode(replace(old.state, members={})), type=RunState)
        blobs = {name: data for name, data in old.blobs.items() if name != SHARE}
        stale = dict.fromkeys(self._strands[model].blobs) if model in self._strands else {}
        for name in list(self._strands[model].state.members) if model in self._strands else ():
            self._move(name, "")
        checkpoint.blobs |= stored_as(model, stale | blobs)
        self._strands[model] = self._strand(model, part, blobs, self._clock)
        self._rejoin()
        for name in names:
            self._move(name, model)

    def _is_prepared(self, checkpoint: Checkpoint, now: float, devices: Devices, online: Online) -> bool:
        if not (choice := self._choice or self._begin(devices)):
            return True
        self._choice = choice
        while True:
            if not self._have_auditioned(checkpoint, now, devices, online):
                return False
            self._audition(choice.next_step(self._auditions), choice.awaited, now)
            if not self._auditions:
                break
        self._choice = None
        self._settle(checkpoint, choice)
        for name, member in self.state.members.items():
            if name in online and (name in choice.losses or name in choice.unable) and member.model:
                self._strands[member.model].heard(devices[name], online[name])
        return True

    def _begin(self, devices: Devices) -> Choice | None:
        state, phase, models = self.state, self.state.phase, sorted(self._strands)
        if phase.kind == "survey" or (len(models) == 1 and not (state.round > 1 and self._is_due())):
            return None
        differ = len({strand.state.model for strand in self._strands.values()}) == len(models)
        self._everyone, holdout = differ and self._is_due(), state.job.evaluation.holdout
        awaited = schedule.held_out(state.job, devices) if schedule.is_last(state) else []
        names = list(awaited)
        for name, member in state.members.items():
            if member.away or devices[name].revoked or name in self.assignments.held:
                continue
            if member.domain in holdout:
                names += [name] * (phase.kind == "score")
            elif differ and (self._everyone or not member.model) and state.job.trains(name, member.domain):
                names += [name] * (not (member.model and self._strands[member.model].is_busy(name)))
        choosers = {name: state.members.get(name) for name in names}
        choosers = {name: member for name, member in choosers.items() if not (member and member.problem)}
        return Choice(models, choosers, set(awaited)) if choosers else None

    def _is_due(self) -> bool:
        """After the last round nobody moves, as a model is scored and calibrated by those who trained it."""
        state, every, chosen = self.state, self.state.job.clusters.every, self.state.chosen
        if state.round == 0:  # the models are an earlier run's
            return chosen.round is None
        if state.round in (chosen.round, state.job.training.rounds):
            return False
        return state.round % every == 0 if every else state.round.bit_count() == 1 and not chosen.settled

    def _settle(self, checkpoint: Checkpoint, choice: Choice) -> None:
        state, members, trains = self.state, self.state.members, self.state.job.trains
        own = {name: losses for name, losses in choice.losses.items() if trains(name, members[name].domain)}
        placed = sum(bool(members[name].model) for name in own)
        moved = sum(self._give_best(name, losses) for name, losses in own.items())
        if self._everyone:
            revived = 2 * state.round <= state.job.training.rounds and self._revive(checkpoint, own)
            state.chosen = replace(state.chosen, round=state.round, settled=moved <= SETTLED * placed and not revived)
            sizes = Counter(member.model for name, member in members.items() if trains(name, member.domain))
            each = ", ".join(str(sizes[model]) for model in sorted(self._strands))
            log.info("after round %d, %d of %d devices moved; the clusters have %s", state.round, moved, len(own), each)
        live = [model for model, strand in self._strands.items() if not self._is_vacant(strand)]
        for name in choice.losses.keys() - own.keys():
            self._give_best(name, {model: loss for model, loss in choice.losses[name].items() if model in live})
        usual, otherwise = usual_models(state)
        for name, reason in choice.unable.items():
            if members[name].model:
                continue
            if state.job.data.unlabelled or not trains(name, members[name].domain):
                self._move(name, usual.get(members[name].domain, otherwise))
            else:  # nor could it train; it is asked again when it has restarted, or has new labels
                log.warning("%s is left out of this run: %s", name, reason)
                members[name].problem = reason
                self._touched.add(name)

    def _give_best(self, name: str, losses: Mapping[str, float]) -> bool:
        """Returns whether that takes the device from another model."""
        before = self.state.members[name].model
        if (best := min(losses, key=lambda model: (losses[model], model != before, model), default=before)) != before:
            self._move(name, best)
        return before not in (best, "")

    def _revive(self, checkpoint: Checkpoint, losses: Mapping[str, Mapping[str, float]]) -> bool:
        """Each model with no device takes the worse-fitted half of the cluster with the most loss."""
        members, revived = self.state.members, False
        fits = {name: min(each.values()) for name, each in losses.items()}
        for model in self.state.job.clusters.names:
            if model in self._strands and schedule.trainers(self._strands[model].state):
                continue
            clusters: dict[str, list[str]] = {}
            for name in sorted(fits, key=lambda name: (-fits[name], name)):
                clusters.setdefault(members[name].model, []).append(name)
            if divisible := [names for names in clusters.values() if len(names) > 1]:
                names = max(divisible, key=lambda names: sum(map(fits.__getitem__, names)))
                self._split(checkpoint, members[names[0]].model, model, names[: len(names) // 2])
                revived = True
        return revived
