"""The Python API, which the commands are thin layers over. Heavy packages load only in the calls that need them."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Literal

from fedge_coordinator import enrolment, submission
from fedge_coordinator.records import Entry, Watcher
from fedge_coordinator.status import Status, status
from fedge_coordinator.store import Store
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError
from fedge_core.job import Job
from fedge_core.job_file import load_job

if TYPE_CHECKING:
    from fedge_agent.predict import Prediction

log = logging.getLogger(__name__)


class Fleet:
    """The folder that holds a fleet's keys, devices and runs. A `run` left as None means the latest."""

    def __init__(self, dir: Path | str) -> None:
        self.dir = Path(dir)

    def enroll(self, name: str, domain: str | None = None, broker: str | None = None) -> str:
        """A one-time token for a device."""
        with Store(self.dir, create=True) as store:
            enrolment.require_kind(store, simulated=False)
            return enrolment.enroll(store, name, domain, broker).text()

    def revoke(self, name: str) -> None:
        with Store(self.dir) as store:
            enrolment.revoke(store, name)

    def submit(self, job: Job | Path | str, *, again: bool = False) -> int:
        """Queue a job and return its run's number. The same job resumes its run, unless `again`."""
        job = _loaded(job)
        with Store(self.dir, create=True) as store:
            enrolment.require_kind(store, simulated=False)
            if not store.devices():
                log.warning("no device is enrolled in %s yet", self.dir)
            return submission.submit(store, job, again=again)

    def stop(self, run: int | None = None) -> int:
        """Stop a run, by default the one that is going, and return its number."""
        with Store(self.dir) as store:
            return submission.stop(store, run)

    def status(self, run: int | None = None) -> Status:
        with Store(self.dir) as store:
            return status(store, run)

    def runs(self) -> list[Status]:
        """Every run, without the list of devices."""
        with Store(self.dir) as store:
            return [status(store, number, devices=False) for number in sorted(store.runs())]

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
        from fedge_coordinator.serve import on_broker

        if broker and listen:
            raise FedgeError("--listen is for the embedded broker, so it cannot go with --broker")
        job = None if job is None else _loaded(job)
        with Store(self.dir, create=True) as store:
            enrolment.require_kind(store, simulated=False)
            with store.claim(), on_broker(store, broker, listen or enrolment.DEFAULT_LISTEN) as server:
                if ready:
                    ready()
                number = None
                if job:
                    number = submission.submit(store, job, again=again)
                    submission.take_over(store, number)
                elif once:
                    number = store.run().state.number
                server.serve(stop or Event(), watcher, until=number if once else None)
            return status(store, number if once else None)

    def simulate(
        self, job: Job | Path | str, data: Path | str, *, again: bool = False, watcher: Watcher | None = None
    ) -> Status:
        """Run a job in this process, with each subfolder of `data` as a device."""
        from fedge_sim.simulation import boards_in, simulate

        job = _loaded(job)
        boards, digest = boards_in(Path(data), job)
        with Store(self.dir, create=True) as store:
            return status(store, simulate(store, job, boards, digest, again, watcher))

    def export(self, output: Path | str, run: int | None = None) -> Path:
        """Write a run's model as one ONNX file."""
        output = Path(output)
        with Store(self.dir) as store, store.transaction(writes=False):
            state = store.run(run).state
            blobs = store.blobs(state.number)
        if state.state != "done" and not state.round:
            raise FedgeError(f"run {state.number} has not finished a round, so it has no model; --run names another")
        if output.is_dir() or not output.parent.is_dir():
            raise FedgeError(f"cannot write {output}: name a file in a folder that exists")
        if state.state != "done":
            log.warning("run %d is not done; this is its model after round %d", state.number, state.round)

        from fedge_coordinator.exporting import exported

        write_atomically(output, exported(state, blobs), private=False)
        return output


def run_agent(
    dir: Path | str,
    *,
    join: str | None = None,
    data: Path | str | None = None,
    broker: str | None = None,
    engine: Literal["onnx", "torch"] = "onnx",
    model: Path | str | None = None,
    device: str | None = None,
    threads: int = 1,
    memory_mib: int | None = None,
    stop: Event | None = None,
) -> None:
    """Be a device's agent until `stop` is set. `join`, `data` and `broker` are remembered in `dir`."""
    from fedge_agent import service

    if engine == "torch":
        from fedge.torch_worker import check_board

        check_board(str(model) if model else None, device or "cpu")
    elif model or device:
        raise FedgeError("--model and --device are for --engine torch")
    resources = service.Resources(
        module="fedge.torch_worker" if engine == "torch" else "fedge_agent.worker",
        threads=threads,
        memory=memory_mib and memory_mib << 20,
        model=Path(model) if model else None,
        device=device or "cpu",
    )
    service.run_agent(Path(dir), join, Path(data) if data else None, broker, resources, stop or Event())


def predict(model: Path | str, input: Path | str) -> "Iterator[Prediction]":
    """An exported model's answer for each window or sample in a file or folder. Needs no torch."""
    from fedge_agent.predict import predict

    return predict(Path(model), Path(input))


def _loaded(job: Job | Path | str) -> Job:
    return job if isinstance(job, Job) else load_job(job)
