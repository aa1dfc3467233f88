"""Small boards: the memory estimate against real workers, and what cut-down variants do for accuracy.

memory    Each variant runs in a real worker whose cap is the estimate, on random samples, through a survey, scores and
          three rounds. Its peak is what the cap counts: all private memory that is mapped, used or not.
accuracy  The HAPT job in simulation, over paired seeds, with `sync` rounds of 7 devices. Some training subjects are
          given one variant, or are dropped. They are not left to the estimate, for which this model is too small.
"""

import logging
from hashlib import sha256
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import tomllib
import torch

import report
from datasets import HAPT_JOB
from fedge import FedgeError, Fleet, Status, parse_job
from fedge_coordinator.programs.ladder import Ladder
from fedge_coordinator.programs.preparation import prepare
from fedge_coordinator.programs.variants import Variant, Variants, Wish
from fedge_core.plan import Form, pack_program, unpack_program
from fedge_sim.boards import BOARDS
from summaries import paired
from worker_memory import peak

OWN = f"{Path(__file__).with_name('step_models.py')}:"
MIB = 1 << 20

MLP = [784], {"name": "mlp", "args": {"hidden": [1536, 1024]}}
CNN2D = [3, 64, 64], {"name": "cnn2d", "args": {"widths": [32, 64, 128]}}
MOBILENET = {"name": OWN + "mobilenet", "args": {"width": 1.0}, "narrower": [{"width": 0.5}, {"width": 0.25}]}
# The shape of a sample, the job's model, and its other sections.
MODELS = {
    "cnn1d": ([6, 128], {"name": "cnn1d"}, {}),
    "mlp": (*MLP, {}),
    "mlp-scaffold": (*MLP, {"training": {"method": "scaffold"}}),
    "mlp-adamw": (*MLP, {"training": {"optimizer": "adamw"}}),
    "mlp-4bit": (*MLP, {"wire": {"compression": "4bit"}}),
    "mlp-float32": (*MLP, {"wire": {"compression": "none"}}),
    "mlp-ridge": (*MLP, {"training": {"method": "ridge"}}),
    "cnn2d": (*CNN2D, {}),
    "mobilenet": ([3, 64, 64], MOBILENET, {}),
    "resnet18": ([3, 48, 48], {"name": OWN + "resnet18"}, {}),
    "gru": ([6, 64], {"name": OWN + "Recurrent", "args": {"channels": 6, "width": 128, "layers": 1}}, {}),
    "transformer": ([6, 128], {"name": OWN + "Transformer", "args": {"channels": 6, "width": 64, "layers": 2}}, {}),
}

SMALL = "pi-zero-2w"
CASES = {
    "whole": Form(),
    "dropped": None,
    "batches-of-4": Form(parts=8),
    "frozen": Form(frozen=tuple(f"model/conv{n}.{kind}" for n in (1, 2) for kind in ("weight", "bias"))),
    "head": Form(frozen=tuple(f"model/conv{n}.{kind}" for n in (1, 2, 3, 4) for kind in ("weight", "bias"))),
    "half": Form(narrower={"widths": [16, 24, 32, 48]}),
    "quarter": Form(narrower={"widths": [8, 12, 16, 24]}),
    "eighth": Form(narrower={"widths": [4, 6, 8, 12]}),
}


def memory(name: str, engine: str, threads: int, every_rung: bool, scratch: Path) -> list[report.Row]:
    shape, model, sections = MODELS[name]
    data = {"kind": "arrays", "shape": shape, "classes": list(range(10))}
    job = parse_job({"name": name, "data": data, "model": model | {"engine": engine}, **sections})
    state, blobs = prepare(job, None, scratch)
    ladder, main = Ladder(state.job, blobs, scratch), unpack_program(blobs["program"])
    rungs = ladder.rungs()
    if not every_rung:  # the last of each kind
        rungs = list({(bool(rung.form.frozen), bool(rung.form.narrower)): rung for rung in rungs}.values())
    cases = [("as in the job", main, True), *((rung.change, ladder.program(rung.form), True) for rung in rungs)]
    rows = []
    for change, program, trains in cases + [("only scoring", main, False)] * (main.job.training.method != "ridge"):
        need = program.needs[engine]
        estimate = Wish(None, 0, trains, engine, threads).size(program.needs)
        found = peak(state, blobs, program, engine, estimate, trains=trains, threads=threads)
        fits = found is not None
        found = found or peak(state, blobs, program, engine, need.ample - 1, trains=trains, threads=threads)
        sizes = {"estimate_mib": estimate / MIB, "peak_mib": found / MIB, "ratio": estimate / found, "fits": fits}
        rows.append({"model": name, "engine": engine, "variant": change} | sizes)
    return rows


def accuracy(data: Path, cases: list[str], seeds: int, small: int) -> list[report.Row]:
    rows, first = [], None
    for case in cases:
        statuses = [hapt(data, seed, small, CASES[case]) for seed in range(seeds)]
        scores = [100 * status.holdout["accuracy"] for status in statuses]
        first = first or scores
        rows.append(
            {
                "small_boards": small,
                "case": case,
                "accuracy": mean(scores),
                **paired(scores, first),
                "validation_loss": mean(status.validation["loss"] for status in statuses),
                "by_seed": scores,
            }
        )
    return rows


def hapt(data: Path, seed: int, small: int, form: Form | None) -> Status:
    table = tomllib.loads(HAPT_JOB.read_text())
    subjects = sorted({path.name for path in data.glob("subject*")} - set(table["evaluation"]["holdout"]))
    names = np.random.default_rng(seed).permutation(subjects)[:small].tolist()
    table["training"] |= {"schedule": "sync"}
    job = parse_job(table | {"seed": seed, "simulation": {"groups": [{"names": names, "board": SMALL}]}})
    with TemporaryDirectory() as scratch:
        state, blobs = prepare(job, None, Path(scratch))
        program = Ladder(state.job, blobs, Path(scratch)).program(form or Form())
        variant = Variant(sha256(packed := pack_program(program)).digest(), packed, program, "given")

        def fitting(variants: Variants, memory: int, *_: object) -> Variant:
            if memory != BOARDS[SMALL].memory * MIB:
                return variants.main
            if not form:
                raise FedgeError("dropped")
            return variant

        with patch.object(Variants, "fitting", fitting):
            return Fleet(Path(scratch, "fleet")).simulate(job, data, processes=1)


def main() -> None:
    parser = report.parser(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    sizes, scores = parts.add_parser("memory"), parts.add_parser("accuracy")
    sizes.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    sizes.add_argument("--engine", choices=("onnx", "torch"), default="onnx")
    sizes.add_argument("--threads", type=int, default=1)
    sizes.add_argument("--every-rung", action="store_true", help="and not only the last of each kind")
    scores.add_argument("--data", type=Path, required=True, help="the folder of HAPT's subjects")
    scores.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    scores.add_argument("--seeds", type=int, default=5)
    scores.add_argument("--small", type=int, default=14, help="of the 21 training subjects")
    given = parser.parse_args()

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if given.part == "accuracy":
        report.write("small-boards-accuracy", accuracy(given.data, given.cases, given.seeds, given.small), given.out)
        return
    with TemporaryDirectory() as scratch:
        options = given.engine, given.threads, given.every_rung, Path(scratch)
        rows = [row for name in given.models for row in memory(name, *options)]
    report.write(f"small-boards-{given.engine}", rows, given.out)


if __name__ == "__main__":
    main()
