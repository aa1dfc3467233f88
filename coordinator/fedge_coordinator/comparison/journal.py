"""Finished trials, each in a file of its own that is named after all that its result depends on."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from msgspec import DecodeError, json
from msgspec.structs import replace

from fedge_coordinator.comparison.records import Result
from fedge_coordinator.submission import are_unchanged, digest_of, earlier_run
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError
from fedge_core.job import Job, Model, Training
from fedge_learning.backbones.files import backbone_files


class Journal:
    def __init__(self, fleet: Path, folder: Path) -> None:
        self._fleet, self._folder = fleet, folder
        self._release = version("fedge")
        self._files: dict[bytes, tuple[Job, bytes]] = {}  # for each model and method, a digest of what they name
        self._imports: dict[str, str] = {}

    def key(self, asked: Job, settled: Job, pooled: bool, context: bytes) -> str:
        bare = Job(name="-", data=asked.data, model=asked.model, training=Training(method=asked.training.method))
        bare = replace(bare, models=asked.models)
        if (name := json.encode(bare)) not in self._files:
            self._files[name] = bare, self._digest(bare)
        placeless = replace(settled, name="-", model=Model(args=settled.model.args), models={})
        parts = self._release, self._files[name][1], placeless, pooled, context
        return sha256(json.encode(parts, order="deterministic")).hexdigest()[:32]

    def get(self, key: str) -> Result | None:
        """None too for a trial that failed without diverging, as its cause may have been put right."""
        try:
            result = json.decode((self._folder / f"{key}.json").read_bytes(), type=Result)
        except (FileNotFoundError, DecodeError):
            return None
        if result.state == "failed" or not are_unchanged(result.imports):
            return None
        self._imports = result.imports | self._imports
        return result

    def put(self, key: str, result: Result) -> None:
        self._imports = result.imports | self._imports
        if not are_unchanged(self._imports) or any(self._digest(job) != then for job, then in self._files.values()):
            raise FedgeError("a file that the job names has changed during the comparison; run it again")
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / f"{key}.json", json.encode(result))

    def _digest(self, job: Job) -> bytes:
        on_hub = job.model.backbone and not job.model.backbone_folder
        commit = backbone_files(job.model).folder.name if on_hub else ""
        return digest_of(job, earlier_run(self._fleet, job), commit.encode())
