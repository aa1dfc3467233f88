"""The example's own loss on Beijing's air, beside the built-in regression with a range of one width around each answer.

Each range should hold four values in five. The fixed one takes the 10th and 90th percentiles of the built-in model's
errors on the training stations' validation data. Both models have the same layers, and are scored on a station that
never trained, through the exported file.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

import fedge
import report
from datasets import arrays
from fedge_agent.data.files import load
from fedge_core.job import Model
from fedge_core.runtime import open_session
from summaries import columns, plus_minus

JOB = Path(__file__).resolve().parents[1] / "examples/task/job.toml"
MISS = 10  # the interval score's price for each unit by which an 80% range misses


def trial(data: Path, seed: int, own: bool) -> dict[str, float]:
    job = fedge.load_job(JOB, [f"seed={seed}", "export.calibrate=false"])
    if not own:
        job = replace(job, model=Model(name="mlp", args={"hidden": [64, 64]}))
    with TemporaryDirectory() as scratch:
        fleet = fedge.Fleet(scratch)
        assert fleet.simulate(job, data, processes=1).state == "done"
        session = open_session(fleet.export(Path(scratch, "model.onnx")).read_bytes())

    def answered(station: str, split: str) -> list[np.ndarray]:
        x, y = arrays(getattr(load(data / station, job.data, job.evaluation.validation), split))
        return [y, *(each.ravel() for each in session.run(None, {"x": x}))]

    [held] = job.evaluation.holdout
    y, value, *ends = answered(held, "all")
    if not own:
        others = [np.subtract(*answered(each.name, "validation")) for each in data.iterdir() if each.name != held]
        ends = [value + offset for offset in np.percentile(np.concatenate(others), [10, 90])]
    low, high = ends
    missed = (low - y).clip(0) + (y - high).clip(0)
    found = {"coverage_%": 100.0 * (missed == 0), "width": high - low, "interval_error": high - low + MISS * missed}
    return {name: float(each.mean()) for name, each in (found | {"mae": np.abs(value - y)}).items()}


def main() -> None:
    parser = report.parser(__doc__, "the folder of beijing_air's stations")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    for name, own in ("own loss", True), ("built-in, fixed width", False):
        found = [trial(arguments.data, seed, own) for seed in range(arguments.seeds)]
        rows.append({"model": name} | {key: plus_minus(each) for key, each in columns(found).items()})
    report.write("own-task", rows, arguments.out)


if __name__ == "__main__":
    main()
