"""A run with several models, which go through each phase side by side. To the coordinator it is like any other.

    prepare   between two phases, a subclass may move devices from one model to another
    clear     every model opens the phase, with its part of the round's devices
    pool      when all have closed it, their entries become one in the run's history

A model with no device to ask holds the others up for one deadline, and then lets phases pass until one is back.
"""

from collections.abc import Collection, Mapping
from hashlib import sha256
from math import inf

from msgspec.structs import replace

from fedge_coordinator.records import Device, Member, Phase, RunState
from fedge_coordinator.run import Checkpoint, Run
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.lookout import Lookout
from fedge_coordinator.several.audition import Audition
from fedge_coordinator.several.joint import Among, JointAssignments
from fedge_coordinator.several.outfit import Outfit
from fedge_coordinator.several.parts import blobs_of, state_of, stored_as
from fedge_coordinator.several.pooling import pooled
from fedge_coordinator.several.strand import Strand, place_of
from fedge_core.errors import FedgeError
from fedge_core.messages import Failure, Hello, Part, Patches, Result, Task

Devices = Mapping[str, Device]
Online = Mapping[str, Hello]


def digest_of(models: Mapping[str, RunState]) -> bytes:
    return sha256(b"".join(models[name].model for name in sorted(models))).digest()


class SeveralRun:
    def __init__(self, state: RunState, blobs: dict[str, bytes], outfit: Outfit, serial: int, now: float) -> None:
        """`serial` is the highest that the fleet has used."""
        self.state, self.assignments = state, JointAssignments()
        self.head_starts: list[tuple[str, Patches, list[bytes]]] = []
        self._outfit, self._learner = outfit, outfit.learner(state)
        self._clock, self._lookout = now, Lookout()
        self._touched: set[str] = set()
        self._strands: dict[str, Strand] = {}
        self._auditions: dict[str, Audition] = {}  # by model
        for name in state.models:
            part = state_of(name, state)
            part.upset |= state.upset
            if part.state == "failed":
                part.state, part.detail = "waiting", ""
            if state.phase.serial != serial:
                part.phase.cohort = {}
            self._strands[name] = self._strand(name, part, blobs_of(name, blobs), now)
        self._first_serial, self._started, state.upset = serial, state.started, False
        first = min(self._strands.values(), key=lambda strand: strand.place)  # one that diverged has gone back
        phase = first.state.phase if first.place < place_of(state.phase) else state.phase
        state.phase = Phase(phase.kind, phase.round, serial * self._started)
        self._cleared = False
        if any(strand.state.phase.cohort or strand.place > place_of(phase) for strand in self._strands.values()):
            self._clear()
        self._rejoin()

    def heard(self, device: Device, hello: Hello) -> None:
        name, members = device.name, self.state.members
        if name not in members:
            members[name] = Member(device.domain, away=True)
            self._touched.add(name)
            self._lookout.wait_afresh()
            if model := self._model_for(device):
                self._move(name, model)
        self._lookout.news = True
        if run := self._run_of(name):
            run.heard(device, hello)
            return
        member, news = members[name], (hello.boot, hello.condition.counts.get("labelled"))
        member.problem = member.problem if news == (member.boot, member.labelled) else ""
        member.boot, member.labelled, member.domain, member.away = *news, device.domain, bool(hello.condition.resting)

    def lost(self, name: str) -> None:
        if run := self._run_of(name):
            run.lost(name)
        elif member := self.state.members.get(name):
            member.away = True

    def expel(self, name: str) -> None:
        if run := self._run_of(name):
            run.expel(name)

    def task(self, name: str, hello: Hello, now: float) -> tuple[Task | Part, list[bytes]] | None:
        return self._asker(name).task(name, hello, now)

    def expected(self, name: str, serial: int) -> Task | None:
        return self._asker(name).expected(name, serial) if name in self.assignments.held else None

    def limit(self, name: str) -> int:
        return self._asker(name).limit(name) if name in self.assignments.held else 0

    def transit(self, name: str) -> float:
        return self._asker(name).transit(name)

    def accept(self, name: str, result: Result, uploads: bytes, now: float) -> None:
        self._asker(name).accept(name, result, uploads, now)

    def fail(self, name: str, failure: Failure) -> None:
        self._asker(name).fail(name, failure)

    @property
    def wake_at(self) -> float:
        return min(run.wake_at for run in self._runs()) if self._started else self._lookout.next_look

    def advance(self, now: float, devices: Devices, online: Online) -> Checkpoint | None:
        state, checkpoint, changed = self.state, Checkpoint(self.state), False
        state.seconds, self._clock = state.seconds + (now - self._clock) * self._started, now
        before = state.state, state.detail, state.phase.serial
        try:
            if self._started or self._start(now, devices, online):
                changed = self._go_on(checkpoint, now, devices, online)
        except FedgeError as error:
            state.state, state.detail = "failed", str(error)
        if not (changed or checkpoint.entries or before != (state.state, state.detail, state.phase.serial)):
            return None
        self._sum_up()
        checkpoint.members, self._touched = self._touched & state.members.keys(), set()
        return checkpoint

    def _strand(self, name: str, part: RunState, blobs: dict[str, bytes], now: float) -> Strand:
        return Strand(self.state, part, blobs, self._outfit, self._outfit.learner(part), now)

    def _model_for(self, device: Device) -> str:
        """For a device that is new to the run. Empty if that is yet to be found."""
        raise NotImplementedError

    def _obstacle(self, devices: Devices, online: Online) -> str:
        """What the run must wait for before it starts, beyond what any run does."""
        return ""

    def _is_prepared(self, checkpoint: Checkpoint, now: float, devices: Devices, online: Online) -> bool:
        """Asked until it is true, before each phase."""
        return True

    def _is_vacant(self, strand: Strand) -> bool:
        """Whether a model has no device that it could wait for."""
        return False

    def _runs(self) -> list[Run]:
        """All that may have tasks out."""
        return [*self._strands.values(), *(each for each in self._auditions.values() if not each.state.finished)]

    def _audition(self, devices: Mapping[str, list[str]], awaited: Collection[str], now: float) -> None:
        """Have these devices probe these models."""
        self._auditions = {
            model: Audition(self.state, self._strands[model], self._outfit, names, awaited, now)
            for model, names in devices.items()
            if names
        }
        self._rejoin()

    def _have_auditioned(self, checkpoint: Checkpoint, now: float, devices: Devices, online: Online) -> bool:
        for model, audition in self._auditions.items():
            if not audition.state.finished and (own := audition.advance(now, devices, online)):
                self._strands[model].keep(own.blobs)
                self._take(checkpoint, model, own)
                self._rejoin()
        return all(audition.state.finished for audition in self._auditions.values())

    def _rejoin(self) -> None:
        self.assignments.join(run.assignments for run in self._runs())

    def _asker(self, name: str) -> Run:
        return next(run for run in self._runs() if name in run.assignments.held)

    def _run_of(self, name: str) -> Run | None:
        if name in self.assignments.held:
            return self._asker(name)
        return self._strands.get(member.model) if (member := self.state.members.get(name)) else None

    def _move(self, name: str, model: str) -> None:
        """What a device has carried from round to round belongs to the model that it leaves."""
        member = self.state.members[name]
        if left := self._strands.get(member.model):
            del left.state.members[name]
            left.state.upset |= bool(member.counted)
        member.model, member.counted = model, 0
        if joined := self._strands.get(model):
            joined.state.members[name] = member
            member.turn, member.entered = joined.state.turn, joined.state.fair_share - member.credit
        self._touched.add(name)

    def _start(self, now: float, devices: Devices, online: Online) -> bool:
        state = self.state
        if now < self._lookout.next_look:
            return False
        self._lookout.looked(now, len(devices))
        obstacle, patience = schedule.obstacle(state, devices, online, ())
        if not obstacle or self._lookout.waited(now) >= patience:
            obstacle = self._obstacle(devices, online)
        state.state, state.detail = "waiting", obstacle
        if not obstacle:
            self._started, state.phase.serial = True, self._first_serial
            for strand in self._strands.values():
                strand.state.phase.serial = self._first_serial + 1  # so that it counts as started
        return self._started

    def _go_on(self, checkpoint: Checkpoint, now: float, devices: Devices, online: Online) -> bool:
        """Returns whether any model has changed."""
        state, changed = self.state, False
        while True:
            for name, strand in self._strands.items():
                if self._cleared and strand.cleared and self._is_passed_over(strand, now):
                    strand.keep(dropped := strand.sit_out())
                    checkpoint.blobs |= stored_as(name, dropped)
                    changed = True
                if not strand.state.finished:
                    changed |= self._take(checkpoint, name, strand.advance(now, self._among(name, devices), online))
                if strand.state.state == "failed":
                    raise FedgeError(self._about(name, strand.state.detail))
            if self._cleared and all(strand.place > place_of(state.phase) for strand in self._strands.values()):
                self._pool(checkpoint, devices)
            if (
                self._cleared
                or place_of(state.phase)[0] == inf
                or not self._is_prepared(checkpoint, now, devices, online)
            ):
                break
            self._clear()
        self._show()
        return changed or bool(checkpoint.blobs)

    def _take(self, checkpoint: Checkpoint, model: str, own: Checkpoint | None) -> bool:
        strand = self._strands[model]
        self.head_starts += strand.head_starts
        strand.head_starts = []
        if own:
            checkpoint.blobs |= stored_as(model, own.blobs)
            self._touched |= own.members
        return bool(own)

    def _among(self, model: str, devices: Devices) -> Devices:
        def belongs(device: Device) -> bool:
            member = self.state.members.get(device.name)
            return (member.model if member else self._model_for(device)) == model

        return Among(devices, belongs)

    def _is_passed_over(self, strand: Strand, now: float) -> bool:
        if strand.is_open or now < strand.wake_at:
            return False
        if self._is_vacant(strand):
            return True
        waited = now > strand.idle_since + self.state.job.training.deadline and self.state.phase.kind != "survey"
        others = (other for other in self._strands.values() if other.idle_since == inf and not self._is_vacant(other))
        return waited and any(other.place > strand.place for other in others)

    def _clear(self) -> None:
        training, self._cleared = self.state.job.training, True
        sizes = {name: len(schedule.trainers(strand.state)) for name, strand in self._strands.items()}
        cohorts = _apportioned(training.devices_per_round, sizes, self.state.round)
        buffers = _apportioned(training.buffer, sizes, self.state.round)
        for name, strand in self._strands.items():
            if strand.place == place_of(self.state.phase):
                cohort, buffer = cohorts[name], buffers[name]
                strand.take(cohort, buffer and min(buffer, cohort or buffer))
                strand.clear()

    def _pool(self, checkpoint: Checkpoint, devices: Devices) -> None:
        state, phase, self._cleared = self.state, self.state.phase, False
        shares = (strand.share for strand in self._strands.values())
        current = [
            share for share in shares if share and (share.entry.kind, share.entry.round) == (phase.kind, phase.round)
        ]
        self._sum_up()
        checkpoint.entries.append(entry := pooled(state, current, self._learner, devices))
        state.round = phase.round
        state.validation = entry.validation if phase.kind == "score" else entry.validation or state.validation
        state.holdout = entry.holdout if phase.kind == "score" else state.holdout
        if not (upcoming := schedule.following(phase, state.job)) and state.holdout and not state.holdout.metrics:
            for strand in self._strands.values():  # so that the same job has them scored again
                strand.state.state, strand.state.phase = "waiting", Phase("score", phase.round)
            reasons = {name: member.problem for name, member in state.members.items()} | entry.left_out
            missing = {name: reasons.get(name) or "it was not there" for name in state.holdout.missing}
            raise FedgeError(
                f"the models are trained, but no held-out domain could be scored; {schedule.first(missing)}"
            )
        state.phase = replace(upcoming or Phase("calibrate", phase.round), serial=phase.serial)

    def _show(self) -> None:
        state = self.state
        going = {name: each.state for name, each in self._strands.items() if each.cleared or each.is_open}
        state.detail = next((self._about(name, part.detail) for name, part in going.items() if part.detail), "")
        state.phase.deadline = max((part.phase.deadline or 0 for part in going.values()), default=0) or None
        state.state = "waiting" if going and all(part.state == "waiting" for part in going.values()) else "running"
        if all(strand.state.finished for strand in self._strands.values()):
            state.state = "done"

    def _about(self, model: str, text: str) -> str:
        return f"{text} (model {model})" if len(self._strands) > 1 else text

    def _sum_up(self) -> None:
        state, parts = self.state, {name: strand.state for name, strand in self._strands.items()}
        state.models = {name: replace(part, members={}) for name, part in parts.items()}
        state.model = digest_of(parts)
        state.taught = state.taught.union(*(part.taught for part in parts.values()))
        state.samples_shared = any(part.samples_shared for part in parts.values())
        each = {name: part.notes for name, part in parts.items()}
        common = [note for note in next(iter(each.values())) if all(note in notes for notes in each.values())]
        own = (self._about(name, note) for name, notes in each.items() for note in notes if note not in common)
        state.notes = (*common, *own)
        state.round = min(state.round, *(part.round for part in parts.values()))


AnyRun = Run | SeveralRun


def _apportioned(seats: int | None, sizes: Mapping[str, int], round: int) -> Mapping[str, int | None]:
    """In proportion over the rounds, and at least one each."""
    if not seats or not (total := sum(sizes.values())):
        return dict.fromkeys(sizes, seats)
    due = {name: seats * size for name, size in sizes.items()}
    return {name: max(1, due[name] * (round + 1) // total - due[name] * round // total) for name in sizes}
