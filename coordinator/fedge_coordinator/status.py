"""What `fedge status` and `fedge runs` report, read from the store whether or not a coordinator is up."""

from heapq import nsmallest

from msgspec import Struct, field
from msgspec.structs import replace

from fedge_coordinator.alerts import alerts
from fedge_coordinator.continual.record import ContinualStatus, continual_status
from fedge_coordinator.privacy import consent
from fedge_coordinator.records import Member, RunState, Score, State
from fedge_coordinator.releases.rollout import RolloutState
from fedge_coordinator.releases.rollout_status import RolloutStatus, remark, rollout_status
from fedge_coordinator.several.audience import Audience
from fedge_coordinator.several.status import ModelStatus, models_of, weights_exchanged
from fedge_coordinator.store import Store, StoredRun
from fedge_core import verdict
from fedge_core.errors import printable
from fedge_core.messages import Condition, Standing
from fedge_core.release import Fitted
from fedge_core.room import looks_full
from fedge_core.serving import Serving


class ServingStatus(Struct, frozen=True):
    release: int | None  # that is answering
    trouble: str
    missed: int  # inputs, since the agent started
    inputs: int  # in the last whole spell, and of those:
    unknown: float | None  # the share that was unlike the training data
    novelty: float | None
    alarms: int | None = None  # boards in alarm, if the release finds anomalies; the last two are then of its scores

    @classmethod
    def of(cls, told: Serving) -> "ServingStatus":
        if not (drift := told.drift):
            return cls(told.release, printable(told.trouble), told.missed, 0, None, None)
        spell = drift.inputs, drift.unknown / 100, drift.novelty, drift.alarms
        return cls(told.release, printable(told.trouble), told.missed, *spell)


class FittedStatus(Struct, frozen=True):
    way: str  # by which the board fitted the model that it serves; empty if it serves the global one
    samples: int
    error: float | None  # of its own model on its validation data, as a canary measures it
    global_error: float | None
    detail: str  # all this in words

    @classmethod
    def of(cls, told: Fitted) -> "FittedStatus":
        own, other = (told.evidence.gap.new, told.evidence.gap.old) if told.evidence else (None, None)
        return cls(printable(told.way), told.samples, own, other, printable(verdict.of_fit(told)))


class DeviceStatus(Struct, frozen=True, gc=False):
    name: str
    domain: str
    state: str  # "enrolled" until it joins, then "online", "offline" or "revoked"
    holdout: bool
    trains: bool  # not if it is held out, revoked, or left out by training.only
    model: str  # that it belongs to, in a run with several
    samples: int
    updates: int
    problem: str
    alerts: tuple[str, ...]  # about its twin, its protocol version or its token
    notes: tuple[str, ...]
    lapse: str  # why its latest task came to nothing, if it did
    resting: str
    variant: str  # how its program is cut down to fit
    step_seconds: float | None
    link_bytes_per_second: float | None
    memory: int | None  # this and the rest are as the device last reported
    cores: int | None
    accelerator: str
    temperature: int | None
    battery: int | None
    bytes_left: int | None
    counts: dict[str, int]
    serving: ServingStatus | None
    release: int | None  # the number of the one that it serves, as it last reported
    release_model: str  # which of that release's it serves, if there are several
    release_note: str  # why that is not the fleet's
    fitted: FittedStatus | None  # what it has made of that release for itself


class Status(Struct, frozen=True, kw_only=True):
    state: State = "waiting"
    detail: str = ""
    stopped: bool = False  # a stopped run counts as failed until it is resumed
    simulated: bool = False
    coordinator: bool = False  # whether one is running
    run: int | None = None
    job: str | None = None
    round: int = 0
    rounds: int = 0
    seconds: float = 0.0
    deadline: float | None = None  # of the open phase, in seconds from its start
    parameters: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes_float32: int = 0  # for comparison: the same updates, and a model for each, as bare float32
    model_sha256: str | None = None
    epsilon: float | None = None  # spent so far; this and the next three are None without differential privacy
    epsilon_budget: float | None = None
    delta: float | None = None
    privacy_unit: str | None = None
    secure_aggregation: bool = False
    validation: dict[str, float] = field(default_factory=dict)
    validation_round: int | None = None
    holdout: dict[str, float] = field(default_factory=dict)
    holdout_round: int | None = None
    holdout_samples: int = 0
    holdout_domains: dict[str, dict[str, float]] = field(default_factory=dict)
    holdout_missing: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    models: list[ModelStatus] = field(default_factory=list)  # if it has several; the scores above are over all
    enrolled: int = 0  # devices, the revoked too
    trainers: int = 0  # of those, the ones that are neither held out nor revoked
    untrained: list[str] = field(default_factory=list)  # the trainers of which no update has counted
    rollout: RolloutStatus | None = None
    continual: ContinualStatus | None = None
    devices: list[DeviceStatus] = field(default_factory=list)


def status(store: Store, number: int | None = None, most: int | None = None) -> Status:
    """Of more than `most` devices, it lists those that most need attention. With 0 it says nothing of devices."""
    attended, simulated = store.attended(), bool(store.get("simulated"))
    with store.transaction(writes=False):
        stored = store.run(number) if number is not None or store.runs() else None
        fleet = _fleet(store, stored.state if stored else None, attended, most) if most != 0 else Status()
        fleet, queue = replace(fleet, continual=continual_status(store, attended)), store.queue()
    if not stored:
        detail = f"run {queue[0]} is a trial of `fedge compare`" if queue else "no job has been submitted"
        return replace(fleet, detail=detail, simulated=simulated, coordinator=attended)

    run = stored.state
    state, detail = _standing(stored, attended, queue, bool(store.get("gateway")))
    if attended and not run.finished and looks_full(store.folder):  # which the coordinator cannot write down
        detail = f"the disk that holds {store.folder} is full"
    holdout, privacy = run.holdout or Score(0, {}, 0), run.job.privacy
    return replace(
        fleet,
        state=state,
        detail=detail,
        stopped=stored.stopped and not run.finished,
        simulated=simulated,
        coordinator=attended,
        run=run.number,
        job=run.job.name,
        round=run.round,
        rounds=run.job.training.rounds,
        seconds=round(run.seconds, 3),
        deadline=round(run.phase.deadline, 3) if state == "running" and run.phase.deadline else None,
        parameters=run.parameters,
        bytes_up=run.bytes_up,
        bytes_down=run.bytes_down,
        bytes_float32=2 * 4 * weights_exchanged(run),
        model_sha256=run.model.hex(),
        epsilon=privacy.epsilon and (run.epsilon or 0.0),
        epsilon_budget=privacy.epsilon,
        delta=privacy.delta if privacy.epsilon else None,
        privacy_unit=privacy.unit if privacy.epsilon else None,
        secure_aggregation=privacy.secure_aggregation,
        validation=run.validation.metrics if run.validation else {},
        validation_round=run.validation.round if run.validation else None,
        holdout=holdout.metrics,
        holdout_round=run.holdout.round if run.holdout else None,
        holdout_samples=holdout.samples,
        holdout_domains=holdout.domains,
        holdout_missing=holdout.missing,
        notes=run.notes,
        models=models_of(run),
    )


def _fleet(store: Store, run: RunState | None, attended: bool, most: int | None) -> Status:
    """A status with only what it says of devices."""
    members, holdout, nobody = run.members if run else {}, run.job.evaluation.holdout if run else (), Member("")
    listed = roll = store.roll(attended)

    def trains(name: str, domain: str, state: str) -> bool:
        return state != "revoked" and (not run or run.job.trains(name, domain))

    trainers = [row[0] for row in roll if trains(*row)]

    rollout = store.rollout()
    standings, alerted = store.standings() if rollout else {}, alerts(store)
    audiences = {number: store.audience(number) for number in {standing.number for standing in standings.values()}}

    def calm(row: tuple[str, str, str]) -> tuple[bool, ...]:
        member = members.get(row[0], nobody)
        lags = remark(standings.get(row[0]), rollout)
        well = row[0] not in alerted and not member.problem and not member.limits
        return well, not lags, not member.lapse, not member.withheld, row[2] == "online"

    if most and len(roll) > most:
        listed = sorted(nsmallest(most, roll, key=calm))
    conditions = store.conditions(None if listed is roll else [name for name, _, _ in listed])
    return Status(
        enrolled=len(roll),
        trainers=len(trainers),
        untrained=[name for name in trainers if not members.get(name, nobody).updates],
        devices=[
            _device(
                *row,
                row[1] in holdout and row[2] != "revoked",
                trains(*row),
                members.get(row[0], nobody),
                conditions.get(row[0]),
                standings.get(row[0]),
                rollout,
                alerted.get(row[0], ()),
                audiences,
            )
            for row in listed
        ],
        rollout=rollout_status(store, roll, standings),
    )


def _standing(stored: StoredRun, attended: bool, queue: list[int], gateway: bool) -> tuple[State, str]:
    run = stored.state
    if run.finished:
        return run.state, run.detail
    if stored.stopped:
        return "failed", "stopped; submit the same job to resume it"
    if not attended:
        return "waiting", "the gateway is not running" if gateway else "no coordinator is running"
    if queue[0] != run.number:
        return "waiting", f"queued behind run {queue[0]}"
    return run.state, run.detail


def _device(
    name: str,
    domain: str,
    state: str,
    holdout: bool,
    trains: bool,
    member: Member,
    reported: Condition | None,
    standing: Standing | None,
    rollout: RolloutState | None,
    alerts: tuple[str, ...],
    audiences: dict[int, Audience | None],
) -> DeviceStatus:
    condition, rate = reported or Condition(), member.link and member.link.rate
    return DeviceStatus(
        name=name,
        domain=domain,
        state=state,
        holdout=holdout,
        trains=trains,
        model=member.model,
        samples=member.samples,
        updates=member.updates,
        problem=member.problem,
        alerts=alerts,
        notes=member.notes + member.remarks + member.limits + consent.remarks(name, member),
        lapse=member.lapse,
        resting=printable(condition.resting),
        variant=member.variant,
        step_seconds=round(member.speed.step, 6) if member.speed else None,
        link_bytes_per_second=round(rate) if rate else None,
        memory=condition.memory,
        cores=reported.cores if reported else None,
        accelerator=printable(condition.accelerator),
        temperature=condition.temperature,
        battery=condition.battery,
        bytes_left=condition.bytes_left,
        counts={printable(name): count for name, count in condition.counts.items()},
        serving=ServingStatus.of(condition.serving) if condition.serving else None,
        release=(standing.number or None) if standing else None,
        release_model=audience.model_of(standing.serving)
        if standing and (audience := audiences[standing.number])
        else "",
        release_note=remark(standing, rollout),
        fitted=FittedStatus.of(standing.fitted) if standing and standing.fitted else None,
    )
