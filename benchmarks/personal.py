"""Boards' own models against the global one: fitted with labels, and adapted without.

    python benchmarks/personal.py --data FOLDER [--tables hapt,layers,cwru] [--seeds 3]

Each HAPT subject's rows of each activity are cut in time: the first 70% are its data, and the rest are the later data
on which every model is scored. The job is examples/hapt, so 21 subjects train the global model and nine are new to it.
Each of the 30 then fits the release as its agent would, guards included. Training alone takes the same model from its
first weights, on the same samples, with the settings that did best on seven of the training subjects.

Without labels, each new subject adapts the release to all its recordings, the unlabelled stretches too, and is scored
on all its labelled windows. Skewed sites are the same subjects with only some activities, scored on all six. On CWRU
each load is held out in turn, and the figures are those of `fedge simulate`.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from math import cos, pi
from pathlib import Path
from time import process_time

import numpy as np
import torch
from msgspec import msgpack
from msgspec.structs import replace

import report
from datasets import HAPT_JOB, arrays
from domains import benchmark
from fedge import Fleet, Job, load_job
from fedge_agent.data.files import load
from fedge_agent.data.folder import Files
from fedge_agent.data.samples import Dataset
from fedge_agent.examination import examine
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.releases import Held
from fedge_agent.shelf import Shelf
from fedge_agent.stages import Stages
from fedge_agent.stopwatch import RealStopwatch
from fedge_agent.updater import Examine
from fedge_agent.work import Work
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.releases import fitness
from fedge_coordinator.releases.exporting import with_kit
from fedge_coordinator.releases.releasing import packed
from fedge_coordinator.store import Store
from fedge_core.job.personal import Personal
from fedge_core.learner import CONFUSION
from fedge_core.messages import Task
from fedge_core.plan import Plan, unpack_program
from fedge_core.release import Aim, signed
from fedge_core.runtime import open_session
from fedge_learning.learner import JobLearner
from fedge_learning.network import Network
from fedge_sim.depot import Depot
from report import Row
from summaries import deviation

EARLIER = 0.7
LAYERS = "fedper", "fedbn"
ALONE = {"lr": 0.2, "epochs": 60}
SKEWS = {
    "three activities": ["walking", "walking_upstairs", "walking_downstairs"],
    "two activities": ["sitting", "standing"],
    "five activities": ["walking", "walking_upstairs", "walking_downstairs", "sitting", "standing"],
}


def rewritten(source: Path, target: Path, change: Callable[[list[str], np.ndarray], list[str]]) -> Path:
    """A subject's recordings, with the lines that `change` makes of each row's values and label."""
    texts = {path.name: path.read_text().splitlines() for path in sorted(source.glob("*.csv"))}
    values, labels = zip(*(line.rsplit(",", 1) for text in texts.values() for line in text[1:]), strict=True)
    lines = iter(change(list(values), np.array(labels)))
    target.mkdir(parents=True, exist_ok=True)
    for name, (header, *rows) in texts.items():
        (target / name).write_text("\n".join([header, *filter(None, (next(lines) for _ in rows))]) + "\n")
    return target


def in_time(later: bool) -> Callable[[list[str], np.ndarray], list[str]]:
    def change(values: list[str], labels: np.ndarray) -> list[str]:
        late = np.zeros(len(labels), bool)
        for label in set(labels):
            rows = np.flatnonzero(labels == label)
            late[rows[int(EARLIER * len(rows)) :]] = True
        return [
            f"{row},{label if kept else ''}"
            for row, label, kept in zip(values, labels.tolist(), late == later, strict=True)
        ]

    return change


def unlabelled(only: list[str] | None = None) -> Callable[[list[str], np.ndarray], list[str]]:
    return lambda values, labels: [
        f"{row}," * (not only or label in only) for row, label in zip(values, labels.tolist(), strict=True)
    ]


class Release:
    """Of the latest run in a simulated fleet's folder."""

    def __init__(self, folder: Path, precision: str = "float32", **personal: bool) -> None:
        with Store(folder) as store:
            run, blobs = fitness.exportable(store, None, int8=precision == "int8")
        run.job = replace(run.job, personal=Personal(**personal))
        self.folder, self.job, self.program = folder, run.job, unpack_program(blobs["program"])
        self.values = stored_model(run, self.program, blobs)
        self.model, kit = with_kit(run, blobs, precision, folder / "graphs")
        manifest, parts = packed(self.model, precision, run, run.job.data, self.values, kit)
        self.shelf, self.size = Shelf(folder / "releases", durable=False), sum(map(len, parts))
        for part in parts:
            self.shelf.put(part)
        self.held = Held(signed(msgpack.encode(manifest), bytes(32)))

    def served(self, data: Path) -> bytes:
        """By a board with this data, which kept what the simulated device of its name did."""

        def learnt(series: int) -> bytes | None:
            with closing(Depot(self.folder, False)) as depot:
                memory = depot.progress(data.name).memories.get(series)
                return depot.blob(blob) if memory and (blob := memory.pending or memory.settled) else None

        exam = Examine(Aim(1, 1, self.held.digest, None), self.held, None, False)
        own = examine(exam, self.shelf, Files(data), learnt=learnt).own
        assert own and (own.plan or "fewer than" in own.fitted.note), own
        return self.shelf.get(own.model) if own.model else self.model


def wrong(model: bytes, data: Path, job: Job) -> np.ndarray:
    x, y = arrays(load(data, job.data, 0).all)
    return open_session(model).run(None, {"x": x})[0].argmax(1) != y


def alone(release: Release, data: Path, later: Path, engine: OnnxEngine, lr: float, epochs: int) -> np.ndarray:
    """The run's own training step, with its randomization and label smoothing. Each epoch is a round of one device."""
    job, program = release.job, release.program
    first = {name: value.numpy() for name, value in Network(job, None).tensors().items() if name.startswith("model/")}
    model, samples = release.values | first, load(data, job.data, job.evaluation.validation)
    steps = Plan(tuple(stage for stage in program.plans["train"].stages if stage.trains), ())

    def run(plan: Plan, samples: Dataset, epoch: int = 1, hyper: dict | None = None) -> Stages:
        task = Task(0, None, 0, 0, epoch, "train", job.seed, hyper or {}, 0, bytes(32), None, bytes(32))
        stages = Stages(engine, Work(data.name, task, b"", [], None), program, model, RealStopwatch())
        stages.run(plan, samples, None)
        return stages

    for epoch in range(epochs):
        hyper = JobLearner(job, False).hyper(1) | {"lr": lr * (1 + cos(pi * epoch / epochs)) / 2}
        stages = run(steps, samples, epoch + 1, hyper)
        model = {name: stages.fetch(name) for name in model}
    confusion = run(Plan(program.plans["test"].stages[:1], ()), load(later, job.data, 0)).fetch(CONFUSION)
    return np.arange(confusion.sum()) >= confusion.trace()


def spread(name: str, values: list[float]) -> Row:
    return {name: float(np.mean(values)), f"{name}_sd": deviation(values)}


def changes(site: str, found: list[dict[str, tuple[float, float]]]) -> Row:
    """For each seed, each domain's accuracy before and after, in percent."""
    before, after = (np.array([[pair[side] for pair in seed.values()] for seed in found]) for side in (0, 1))
    row = {"site": site} | spread("global", [*before.mean(1)]) | spread("adapted", [*after.mean(1)])
    gains = after - before
    return row | {"worst_change": float(gains.min()), "worse": int((gains < 0).sum()), "of": gains.size, "seeds": found}


def hapt_rows(data: Path, job: Job, folder: Path, seeds: int, tables: str) -> list[Row]:
    names, new = sorted(path.name for path in data.iterdir()), job.evaluation.holdout
    for name in names:
        rewritten(data / name, folder / "earlier" / name, in_time(False))
        rewritten(data / name, folder / "later" / name, in_time(True))
        for site, only in ({"all": None} | SKEWS).items() if name in new else ():
            rewritten(data / name, folder / site / name, unlabelled(only))
    errors, adapted, costs = defaultdict(list), defaultdict(list), defaultdict(list)

    def note(contender: str, each: Callable[[Path, Path], np.ndarray]) -> None:
        began = process_time()
        errors[contender].append({name: each(folder / "earlier" / name, folder / "later" / name) for name in names})
        costs[contender].append((process_time() - began) / len(names))
        print(contender, sum(found.sum() for found in errors[contender][-1].values()), flush=True)

    for seed, method in product(range(seeds), ["default"] * ("hapt" in tables) + [*LAYERS] * ("layers" in tables)):
        training = replace(job.training, method=method if method == "default" else f"default+{method}")
        run = replace(job, seed=seed, training=training, export=replace(job.export, calibrate=False))
        Fleet(folder / "fleet").simulate(run, folder / "earlier", processes=1)
        release = Release(folder / "fleet", finetune=method == "default", adapt=method == "default")
        note(f"{method}: global", lambda _, later, r=release: wrong(r.model, later, job))
        note(f"{method}: own", lambda data, later, r=release: wrong(r.served(data), later, job))
        if method != "default":
            continue
        (engine := OnnxEngine()).load(release.program)
        note("alone", partial(alone, release, engine=engine, **ALONE))
        for site in "all", *SKEWS:
            models = {name: (release.model, release.served(folder / site / name)) for name in new}
            scores = {n: [100 - 100 * wrong(m, data / n, job).mean() for m in pair] for n, pair in models.items()}
            adapted[f"HAPT, {site}"].append(scores)

    def error(found: list[dict[str, np.ndarray]], among: list[str]) -> list[float]:
        return [100 * np.concatenate([seed[name] for name in among]).mean() for seed in found]

    groups = {"all": names, "trained": [name for name in names if name not in new], "new": list(new)}
    rows = [
        {"model": contender}
        | {key: value for group, among in groups.items() for key, value in spread(group, error(found, among)).items()}
        | {"cpu_s": float(np.mean(costs[contender]))}
        | {"errors": [{name: int(each.sum()) for name, each in seed.items()} for seed in found]}
        for contender, found in errors.items()
    ]
    return rows + [changes(site, found) for site, found in adapted.items()]


def cwru_rows(data: Path, folder: Path, seeds: int) -> list[Row]:
    job, source, folds = benchmark("cwru", data, folder)
    job, found = replace(job, personal=Personal(adapt=True), export=replace(job.export, calibrate=False)), []
    for seed in range(seeds):
        found.append({})
        for fold in folds:
            run = replace(job, seed=seed, evaluation=replace(job.evaluation, holdout=(fold,)))
            scores = Fleet(folder / "cwru").simulate(run, source, processes=1).holdout
            found[-1][fold] = 100 * scores["accuracy"], 100 * scores["adapted_accuracy"]
            print(fold, found[-1][fold], flush=True)
    return [changes("CWRU", found)]


def main() -> None:
    parser = report.parser(__doc__, "a folder with hapt/ and cwru/")
    parser.add_argument("--tables", default="hapt,layers,cwru")
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if options.tables != "cwru":
            rows += hapt_rows(options.data / "hapt", load_job(HAPT_JOB), Path(folder), options.seeds, options.tables)
        if "cwru" in options.tables:
            rows += cwru_rows(options.data, Path(folder), options.seeds)
    report.write("personal", rows, options.out)


if __name__ == "__main__":
    main()
