"""A gateway at work: the coordinator's service towards its devices, and an agent whose worker is the whole site.

It leaves the clock and both wires to its caller, which for a real gateway is `serve.py`.
"""

import logging
from collections.abc import Callable, Iterable
from math import inf

from msgspec.structs import replace

from fedge_agent.failures import excerpt
from fedge_agent.hardware import Hardware
from fedge_agent.machine import Abort, Agent, Attend, Effect, Joined, Refused, Save, Send, Start
from fedge_agent.patching import current_model, packed_program
from fedge_agent.releases import Releases
from fedge_agent.shelf import shelved
from fedge_agent.state import Identity, StateFolder
from fedge_agent.stopwatch import RealStopwatch, Stopwatch
from fedge_agent.updater import Commit, Dismiss, Examine, Keep, Updater
from fedge_agent.work import Failed, Outcome, Work
from fedge_coordinator.programs.variants import only
from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling.schedule import GATHERING
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store
from fedge_core.backbone import blob_name
from fedge_core.errors import FedgeError
from fedge_core.plan import Program
from fedge_core.requests import CountNew, Finding
from fedge_gateway import answer, releases
from fedge_gateway.condition import of_site
from fedge_gateway.counting import Counting
from fedge_gateway.relay import Errand, Relay
from fedge_gateway.vetting import vet

log = logging.getLogger(__name__)

LOOK = 1.0  # seconds between looks at how the site is


class Gateway(Service):
    def __init__(
        self,
        store: Store,
        send: Callable[[str, bytes], None],
        folder: StateFolder,
        identity: Identity,
        send_up: Callable[[bytes], None],
        now: float,
        stopwatch: Callable[[], Stopwatch] = RealStopwatch,
    ) -> None:
        super().__init__(store, send)
        self.queue = []
        self._folder, self._identity, self._send_up, self._stopwatch = folder, identity, send_up, stopwatch
        self._held = Releases(folder.path, identity.token.coordinator)
        self._updater = Updater(
            identity.token.coordinator, holdings := self._held.holdings(), self._held.fetched(holdings)
        )
        releases.follow(holdings, store)
        self._updater.site = releases.site_of(store, {}, {})
        self._exam: Examine | None = None
        self._counting: Counting | None = None
        self._agent = Agent(identity, folder.progress(), updater=self._updater, intake=folder.intake)
        self._relay: Relay | None = None
        self._memory = Hardware().memory()
        self._in_hand: tuple[Work, answer.Carried] | None = None
        self._stuck = False  # it has told the coordinator that no device can do the run's work
        # Until its devices are back, what it could say of the site would be wrong.
        self._expected = {name for name, device in store.devices().items() if not device.revoked}
        self._silent_until: float | None = now + GATHERING
        self._next_look, self._seen = now, 0

    def receive(self, device: str, frame: bytes, now: float) -> None:
        if not self._agent.aside:  # its twin may be on the same site
            super().receive(device, frame, now)

    def connected_upstream(self, now: float) -> None:
        if self._silent_until is None:
            self._act(self._agent.connected(now), now)

    def receive_upstream(self, frame: bytes, now: float) -> None:
        if self._silent_until is None:
            self._act(self._agent.receive(frame, now), now)

    def leave(self, now: float) -> None:
        self._act(self._agent.leaving(), now)

    @property
    def problem(self) -> str:
        """A site can do without its coordinator for a while, so silence is none."""
        return self._agent.problem if self._agent.joined else ""

    @property
    def wake_at(self) -> float:
        if (self._relay and self._relay.report) or len(self.machine.online) != self._seen:
            return 0.0
        return min(super().wake_at, self._next_look, self._agent.wake_at if self._silent_until is None else inf)

    def tick(self, now: float) -> None:
        super().tick(now)
        if self._relay and (report := self._relay.report):
            assert self._in_hand
            (work, carried), self._in_hand, self._relay.report = self._in_hand, None, None
            task, answered = work.task, len(report.ledger.answers)
            log.info("run %d, round %d: %s, %d answered", task.run, task.round, task.plan, answered)
            self._finish(answer.outcome(report, work, carried, self._folder.shelf, now, self._stopwatch()), now)
        if now >= self._next_look or len(self.machine.online) != self._seen:
            self._look(now)
        if self._silent_until is None:
            self._act(self._agent.tick(now), now)

    def _follow_queue(self, changed: bool, now: float) -> None:
        """Its runs come from upstream."""

    def _look(self, now: float) -> None:
        online = self.machine.online
        self._next_look, self._seen = now + LOOK, len(online)
        announce = self._silent_until is not None
        if self._silent_until is not None and now < self._silent_until and not self._expected <= online.keys():
            return
        members = self._relay.state.members.values() if self._relay else ()
        if self._stuck and not self._agent.aside and any(not member.problem for member in members):
            # A coordinator tries a device again once its agent has restarted.
            self._agent = Agent(self._identity, self._agent.progress, updater=self._updater, intake=self._folder.intake)
            self._stuck, announce = False, True
        self._silent_until = None
        condition = of_site([hello.condition for hello in online.values()])
        if not (condition.resting and self._agent.working):  # those that have answered still count
            effects = self._agent.report(condition, now)
            self._act([*effects, *self._agent.connected(now)] if announce else effects, now)
        if self._exam and (found := releases.outcome(self._exam, self.machine.rollout.state)):
            self._exam = None
            self._act(self._agent.examined(found), now)
        if (counting := self._counting) and (finding := counting.finding(now)):
            self._counting = None
            self._act(self._agent.attended(counting.request, finding, now), now)
        if self._updater.holdings.serial:
            site = releases.site_of(self._store, self.machine.online, self.machine.rollout.standings)
            self._act(self._agent.survey(site), now)

    def _act(self, effects: Iterable[Effect], now: float) -> None:
        for effect in effects:
            match effect:
                case Send(frame):
                    self._send_up(frame)
                case Joined():
                    self._identity = replace(self._identity, joined=True)
                    self._folder.save_identity(self._identity)
                    log.info("%s has joined the fleet; later starts need no token", self._agent.name)
                case Refused(reason):
                    raise FedgeError(f"the coordinator refused {self._agent.name}: {reason}")
                case Save(progress, part):
                    self._folder.save_progress(progress, part)
                case Start(work):
                    try:
                        self._start(work, now)
                    except MemoryError:
                        reason = f"the model needs more than the gateway's {self._memory >> 20} MiB of memory"
                        self._finish(Failed(work.task.serial, reason, reason), now)
                    except (FedgeError, ValueError) as error:  # the latter if the model that it holds is another shape
                        self._finish(Failed(work.task.serial, excerpt(error), excerpt(error)), now)
                case Attend(request) if isinstance(request.asks, CountNew):
                    self._counting = Counting(request, self.census, self.machine, now)
                    self._fresh = True
                case Attend(request):
                    finding = Finding("it is a gateway; give --dir its own folder, to reach the devices behind it")
                    self._act(self._agent.attended(request, finding, now), now)
                case Keep(part):
                    self._held.shelf.put(part, replaceable=True)
                case Commit(holdings, tidy):
                    self._held.commit(holdings)
                    releases.follow(holdings, self._store)
                    if tidy:
                        self._held.tidy(holdings)
                    self._follow_rollout(now)
                case Examine():
                    if found := releases.begin(effect, self._store, self._held):
                        self._act(self._agent.examined(found), now)
                    else:
                        self._exam = effect
                        self._follow_rollout(now)
                case Dismiss():
                    self._exam = None
                    releases.dismiss(self._store)
                    self._follow_rollout(now)
                case Abort() if self._relay:
                    self._relay.report = self._in_hand = None
                    self._relay.abandon()
                    self._carry_out(self.machine.tick(now))

    def _finish(self, outcome: Outcome, now: float) -> None:
        if isinstance(outcome, Failed):
            log.warning(outcome.reason)
            members = self._relay.state.members.values() if self._relay else ()
            self._stuck = outcome.trouble == "error" and all(member.problem for member in members)
        self._act(self._agent.finished(outcome, now), now)

    def _start(self, work: Work, now: float) -> None:
        task, shelf, relay = work.task, self._folder.shelf, self._relay
        shelf.keep_only(self._agent.progress.blobs())  # tasks that failed have left theirs
        same = relay and (relay.state.series, relay.variant.digest) == (task.series, task.program)
        # A coordinator that was restored from a backup goes back to an earlier round.
        if relay and same and not relay.state.finished and task.round >= relay.state.phase.round:
            if work.program:
                packed_program(work, shelf)
            relay.begin(self._errand(work, relay.variant.program, now))
            self._carry_out(self.machine.tick(now))
            return
        variants = only(packed_program(work, shelf))
        program, serial = variants.main.program, self._store.get("serial") or 0
        errand = self._errand(work, program, now)
        parts = {blob_name(part): shelved(shelf, part) for part in (program.backbone.parts if program.backbone else ())}
        self._relay = Relay(self._state_of(work, program), variants, serial, errand, parts)
        self._relay.begin(errand)
        self._carry_out(self.machine.start(self._relay, now))

    def _errand(self, work: Work, program: Program, now: float) -> Errand:
        shelf = self._folder.shelf
        vet(program, work.task, self._memory)
        current_model(work, program, shelf)
        carried = answer.carried_by(work, shelf)
        self._in_hand, self._stuck = (work, carried), False
        return Errand(work.task, work.patches, shelved(shelf, work.task.model), carried.counted, now)

    def _state_of(self, work: Work, program: Program) -> RunState:
        """The record of the task's run, which becomes the one that `status` shows."""
        store, task = self._store, work.task
        with store.transaction():
            if not (number := store.find_run(digest := str(task.series).encode())):
                uploads = [upload for plan in program.plans.values() for upload in plan.uploads]
                statistics = {upload.tensor for upload in uploads if upload.privacy != "update"}
                size = sum(spec.size for name, spec in program.tensors("model/").items() if name not in statistics)
                state = RunState(
                    job=program.job, parameters=size, normalizes=False, series=task.series, model=task.model, chain=[]
                )
                number = store.add_run(digest, state, {})
            for other in {number, *store.queue()}:
                store.set_stopped(other, other != number)
            store.make_latest(number)
        return store.run(number).state
