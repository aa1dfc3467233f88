"""A real fleet on Mosquitto with a tiny job: the coordinator and each agent are processes of their own."""

import shutil
from contextlib import ExitStack

import toys
from brokers import Mosquitto
from fedge import Fleet, load_job
from processes import Processes, eventually

TRAINERS = ("d0", "d1")
SETTINGS = ("evaluation.holdout=[]", f"training.min_devices={len(TRAINERS)}")


class RealFleet(Processes):
    """A context manager. The job is `toys.JOB`, which is under `sync`, on `TRAINERS`; `settings` are as for --set."""

    def __init__(self, folder, *, program, waves, config=""):
        super().__init__(folder)
        self.fleet, self.waves = Fleet(folder / "fleet"), waves
        self.broker = Mosquitto(program, config)
        self._stack = ExitStack()
        (folder / "job.toml").write_text(toys.JOB)

    def __enter__(self):
        self._stack.enter_context(self.broker)
        self._stack.callback(super().__exit__)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def finish(self, *arguments, status=0, **options):
        """Forks a command, and returns its output."""
        process = self.fork(*arguments, **options)
        assert process.wait() == status, process.output()
        return process.output()

    def coordinator(self, *settings, once=True, url=None, **options):
        """Starts the job, or resumes it."""
        arguments = "--dir=fleet", "--broker", url or self.broker.url, *["--once"] * once
        return self.fork("coordinator", "job.toml", *arguments, *as_options(settings), **options)

    def agent(self, name, *options, url=None):
        """Enrols it at its first start. `url` is how it reaches the broker, such as through a `brokers.Proxy`."""
        return self.start(*self.agent_command(name, *options, url=url))

    def agent_command(self, name, *options, url=None):
        """Its worker does not give way, or it would hardly run on a loaded machine."""
        if not (self.folder / name / "identity.json").exists():
            token = self.fleet.enroll(name, broker=url or self.broker.url)
            options = "--join", token, "--data", self.waves / name, "--nice=0", *options
        return "agent", "--dir", name, *options

    def agents(self, *options, url=None):
        return [self.agent(name, *options, url=url) for name in TRAINERS]

    def reach(self, round):
        eventually(lambda: (self.fleet.dir / "fleet.db").exists() and self.fleet.status(most=0).round >= round)

    def undisturbed(self, *settings):
        """The `model_sha256` that the job must end with, by a simulation."""
        data, simulated = self.folder / "trainers", self.folder / "simulated"
        for name in TRAINERS:
            shutil.copytree(self.waves / name, data / name, dirs_exist_ok=True)
        options = "--data", data, "--dir", simulated, "--processes=1", *as_options(settings)
        self.finish("simulate", "job.toml", *options)
        return Fleet(simulated).status().model_sha256

    def job(self, *settings):
        return load_job(self.folder / "job.toml", [*SETTINGS, *settings])


def as_options(settings):
    return [f"--set={setting}" for setting in (*SETTINGS, *settings)]
