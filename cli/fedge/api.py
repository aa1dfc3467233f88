"""The Python API, which the commands are thin layers over. Heavy packages load only in the calls that need them."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from msgspec.structs import replace

from fedge import exports, rollouts, waiting
from fedge.showing import Showing
from fedge.upkeep import Upkeep
from fedge_agent.data.own import Reader
from fedge_coordinator import enrolment, labelling, submission
from fedge_coordinator.asking import WAIT
from fedge_coordinator.comparison.records import BASELINES, POOLED, Comparison, Design, Follower, Settings
from fedge_coordinator.continual.record import is_latest_cycle
from fedge_coordinator.expiry import LIFE, seconds_in
from fedge_coordinator.labelling import Labelled
from fedge_coordinator.records import Entry, Watcher
from fedge_coordinator.releases.rollout_status import RolloutStatus
from fedge_coordinator.spans import When, span_of
from fedge_coordinator.status import Status, status
from fedge_coordinator.store import ONE_AT_A_TIME, Store
from fedge_core.address import require_one_broker
from fedge_core.errors import FedgeError
from fedge_core.job import Job
from fedge_core.job.continual import Continual
from fedge_core.job_file import load_job
from fedge_core.tasks import TASKS
from fedge_core.tenancy import require_vacant

log = logging.getLogger(__name__)


class Fleet(Showing, Upkeep):
    """The folder that holds a fleet's keys, devices and runs. A `run` left as None means the latest."""

    def __init__(self, dir: Path | str) -> None:
        self.dir = Path(dir)

    def enroll(self, name: str, domain: str | None = None, broker: str | None = None, *, expires: str = LIFE) -> str:
        """A one-time token for a device. It `expires` in a time such as "12h" or "90d", or "never"."""
        life = seconds_in(expires)
        with enrolment.real_fleet(self.dir, create=True) as store:
            return enrolment.enroll(store, name, domain, broker, life).text()

    def enroll_many(
        self,
        domains: Mapping[str, str | None],
        broker: str | None = None,
        *,
        renew: bool = False,
        logins: Mapping[str, enrolment.Login] | None = None,
        expires: str = LIFE,
    ) -> dict[str, str]:
        """Tokens by name, for the new devices among these. `renew` adds those that have not joined, or are revoked."""
        life = seconds_in(expires)
        with enrolment.real_fleet(self.dir, create=True) as store:
            tokens = enrolment.enroll_many(store, domains, broker, renew=renew, logins=logins, life=life)
        return {token.device: token.text() for token in tokens}

    def revoke(self, name: str) -> None:
        with Store(self.dir) as store:
            enrolment.revoke(store, name)

    def label(
        self, spans: Iterable[tuple[str, When, When, str]], *, trust_clock: bool = False, wait: float = WAIT
    ) -> list[Labelled]:
        """Label what sensors recorded: each span is a device, from, to and a label, which is empty to take labels off.

        A device that is away has its spans when it is back. `labels` then shows what came of them.
        """
        checked = [(device, span_of(start, stop, label)) for device, start, stop, label in spans]
        with enrolment.real_fleet(self.dir) as store:
            return labelling.label(store, checked, trust_clock, wait)

    def labels(self) -> list[Labelled]:
        with Store(self.dir) as store:
            return [*labelling.outcomes(store.requests())]

    def submit(self, job: Job | Path | str, *, again: bool = False) -> int:
        """Queue a job and return its run's number. The same job resumes its run, unless `again`."""
        job = _loaded(job)
        with enrolment.real_fleet(self.dir, create=True) as store:
            enrolment.refuse_gateway(store)
            if not store.names_around("", 1):
                log.warning("no device is enrolled in %s yet", self.dir)
            return submission.submit(store, job, again=again)

    def wait(self, run: int | None = None, watcher: Watcher | None = None) -> Status:
        """Until a coordinator in another process has ended the run."""
        with Store(self.dir) as store:
            return status(store, waiting.run_to_end(store, run, watcher))

    def stop(self, run: int | None = None) -> int:
        """Stop a run, by default the one that is going, and return its number."""
        with Store(self.dir) as store:
            enrolment.refuse_gateway(store)
            return submission.stop(store, run)

    def status(self, run: int | None = None, most: int | None = None) -> Status:
        """Of more than `most` devices, it lists those that most need attention."""
        with Store(self.dir) as store:
            return status(store, run, most)

    def runs(self) -> list[Status]:
        """Every run, without its devices."""
        with Store(self.dir) as store:
            return [status(store, number, most=0) for number in sorted(store.runs() + store.runs(trials=True))]

    def history(self, run: int | None = None) -> list[Entry]:
        with Store(self.dir) as store:
            return store.history(store.run(run).state.number)

    def coordinate(
        self,
        job: Job | Path | str | None = None,
        *,
        broker: str | None = None,
        listen: str | None = None,
        once: bool = False,
        again: bool = False,
        stop: Event | None = None,
        ready: Callable[[], None] | None = None,
        watcher: Watcher | None = None,
    ) -> Status:
        """Be the fleet's coordinator until `stop` is set or, with `once`, until the job ends.

        `ready` is called when the broker is reached, from which point tokens name it.
        """
        from fedge_coordinator.enduring import endure
        from fedge_coordinator.serve import on_broker
        from fedge_coordinator.service import Service

        require_one_broker(broker, listen)
        job = None if job is None else _loaded(job)
        require_vacant(self.dir, ONE_AT_A_TIME)
        with enrolment.real_fleet(self.dir, create=True) as store:
            enrolment.refuse_gateway(store)
            with store.claim(), on_broker(store, broker, listen) as server:
                if ready:
                    ready()
                number = None
                if job:
                    number = submission.submit(store, job, again=again)
                    submission.take_over(store, number)
                elif once:
                    number = store.run().state.number
                start, stands = partial(Service, store, server.send, watcher), is_latest_cycle(store, number)
                endure(store, server, start, stop or Event(), number if once else None)
            return status(store, number if once and not stands else None)

    def simulate(
        self,
        job: Job | Path | str,
        data: Path | str | Reader,
        *,
        again: bool = False,
        watcher: Watcher | None = None,
        processes: int | None = None,
        dask: str | None = None,
    ) -> Status:
        """Run a job on a virtual fleet made of `data`: on all cores, some `processes`, or a `dask` scheduler."""
        from fedge_sim.simulation import simulate_data

        data = Path(data) if isinstance(data, str) else data
        return self.status(simulate_data(self.dir, _loaded(job), data, again, watcher, processes, dask))

    def compare(
        self,
        job: Job | Path | str,
        data: Path | str | Reader | None = None,
        methods: Sequence[str] | Mapping[str, Settings] = ("default", "fedavg"),
        *,
        folds: str | int | Mapping[str, Sequence[str]] | None = None,
        only: Collection[str] = (),
        seeds: int = 3,
        grid: Mapping[str, Sequence[Any]] | None = None,
        budget: int | None = None,
        tuning_seeds: int = 1,
        untuned: Collection[str] = (),
        baselines: Collection[str] = BASELINES,
        alone: int = 10,
        metric: str | None = None,
        again: bool = False,
        processes: int | None = None,
        plots: bool = True,
        follower: Follower | None = None,
    ) -> Comparison:
        """Score methods on domains left out in turn: on a virtual fleet made of `data`, or else on this fleet."""
        from fedge_coordinator.comparison import live
        from fedge_sim.simulation import paths_in
        from fedge_sim.trials import in_simulation

        job = replace(_loaded(job), continual=Continual())
        if data is None:
            if processes:
                raise FedgeError("--processes is for a simulation, so it goes with --data")
            live.require_fleet(self.dir)
            opener, baselines = partial(live.on_fleet, self.dir, job), [name for name in baselines if name != POOLED]
        else:
            data = Path(data) if isinstance(data, str) else data
            paths_in(Path(data), job)  # so that a wrong path is refused at once
            opener = partial(in_simulation, self.dir, job, data, processes)
        from fedge_coordinator.comparison import running  # loads torch

        metric = metric or TASKS[job.data.task].headline
        design = Design(
            methods, folds, only, seeds, grid or {}, budget, tuning_seeds, untuned, baselines, alone, metric
        )
        found = running.compare(self.dir, job, design, opener, again, follower, live=data is None)
        if plots and found.standings:
            from fedge.plots import draw

            draw(found, self.dir)
        return found

    def export(
        self,
        output: Path | str,
        run: int | None = None,
        *,
        int8: bool = False,
        float16: bool = False,
        batch: int | None = None,
        model: str | None = None,
    ) -> Path:
        """Write a run's model as one ONNX file, and its card beside it. `batch` fixes its batch size.

        A run with several models needs the name of one.
        """
        return exports.write(self.dir, Path(output), run, int8, float16, batch, model, every=False)[model or ""]

    def export_all(
        self,
        output: Path | str,
        run: int | None = None,
        *,
        int8: bool = False,
        float16: bool = False,
        batch: int | None = None,
    ) -> dict[str, Path]:
        """The same for each of a run's models, by name. If it has several, a file's name ends in its model's."""
        return exports.write(self.dir, Path(output), run, int8, float16, batch, None, every=True)

    def deploy(
        self,
        run: int | None = None,
        *,
        int8: bool = False,
        canaries: Sequence[str] = (),
        tolerance: float = 2.0,
        disagreement: float = 10.0,
        slowdown: float = 2.0,
        timeout: float = 600.0,
        wait: bool = True,
        follower: rollouts.Follower | None = None,
    ) -> RolloutStatus:
        """Send a run's model to canaries, then to all. It returns when it has stopped, or all online have answered."""
        bounds = rollouts.bounds_of(tolerance, disagreement, slowdown, timeout)
        named = [canaries] if isinstance(canaries, str) else canaries
        return rollouts.deploy(self.dir, run, "int8" if int8 else "float32", named, bounds, wait, follower)

    def rollback(
        self, to: int | None = None, *, wait: bool = True, follower: rollouts.Follower | None = None
    ) -> RolloutStatus:
        """Have the boards serve the release before, or an earlier one, or with 0 none."""
        return rollouts.rollback(self.dir, to, wait, follower)


def _loaded(job: Job | Path | str) -> Job:
    return job if isinstance(job, Job) else load_job(job)
