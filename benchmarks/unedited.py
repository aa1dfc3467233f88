"""`fedge init`, then `fedge simulate` with no edit to the job, on five public data sets, beside trivial answers.

init is told only which column of beijing_air to predict. It chooses the held-out domains itself; with --each, every
domain of the four-domain sets is held out in turn, and the mean is given too. Scores are the exported file's, in plain
ONNX Runtime, and must agree with `status`.

The trivial answer is the training domains' commonest class, or their mean. The stronger one knows more than the model
does: it is the held-out data's own commonest class, or the target's previous value (persistence). heart_disease has
grades 0 to 4, which init takes as five classes; its second row reads the same model as disease (above 0) or none.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fedge
import report
from fedge_agent.data.files import load
from fedge_core.runtime import open_session
from summaries import megabytes

LABELS = {"hapt": None, "cwru": None, "pacs": None, "heart_disease": None, "beijing_air": "PM2.5"}
FIGURES = "fedge", "trivial", "stronger"


def trial(data: Path, holdout: list[str] | None) -> list[report.Row]:
    with TemporaryDirectory() as scratch:
        began = time.process_time()
        advice = fedge.init(data, Path(scratch, "job.toml"), label=LABELS[data.name], holdout=holdout)
        fleet = fedge.Fleet(Path(scratch, "fleet"))
        status = fleet.simulate(Path(scratch, "job.toml"), data, processes=1)
        seconds = time.process_time() - began
        assert status.state == "done", status.detail
        session = open_session(fleet.export(Path(scratch, "model.onnx")).read_bytes())

    job, taught, truths, answers = advice.job, [], [], []
    for device in advice.devices:
        dataset = load(data / device, job.data, job.evaluation.validation)
        if device not in job.evaluation.holdout:
            taught.append(np.array(dataset.train.labels))
            continue
        for indices in np.array_split(np.arange(len(dataset.all)), len(dataset.all) // 256 + 1):
            x, y = dataset.all.take(indices)
            truths.append(y)
            answers.append(session.run(None, {"x": x})[0])
    taught, y, answer = map(np.concatenate, (taught, truths, answers))

    if job.data.task == "regression":
        errors = answer[:, 0] - y, taught.mean() - y, np.diff(y)
        scores = {"mae": [np.abs(error).mean() for error in errors]}
    else:
        scores = {"accuracy": accuracies(answer.argmax(1), y, taught)}
    [(metric, (found, *_))] = scores.items()
    assert abs(found - status.holdout[metric]) <= 0.005 * max(found, 1), (found, status.holdout)
    if data.name == "heart_disease":
        scores["accuracy, disease or none"] = accuracies(answer[:, 0] < 0.5, y > 0, taught > 0)

    held = job.evaluation.holdout
    where = {"data": data.name, "held_out": held[0] if len(held) == 1 else f"{len(held)} of {len(advice.devices)}"}
    cost = {"cpu_seconds": seconds, "megabytes": megabytes(status)}
    return [
        where | {"metric": metric} | dict(zip(FIGURES, map(float, figures), strict=True)) | cost
        for metric, figures in scores.items()
    ]


def accuracies(answer: np.ndarray, y: np.ndarray, taught: np.ndarray) -> list[float]:
    return [np.mean(guess == y) for guess in (answer, np.bincount(taught).argmax(), np.bincount(y).argmax())]


def main() -> None:
    parser = report.parser(__doc__, data="the folder that holds the data sets")
    parser.add_argument("--only", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--each", action="store_true", help="hold each domain out in turn, where there are four")
    options = parser.parse_args()
    rows = []
    for name in options.only:
        data = options.data / name
        domains = sorted(path.name for path in data.iterdir() if path.is_dir())
        folds = [[domain] for domain in domains] if options.each and len(domains) == 4 else [None]
        found = [row for holdout in folds for row in trial(data, holdout)]
        rows += found
        for metric in dict.fromkeys(row["metric"] for row in found) if len(folds) > 1 else ():
            alike = [row for row in found if row["metric"] == metric]
            means = {key: float(np.mean([row[key] for row in alike])) for key in (*FIGURES, "cpu_seconds", "megabytes")}
            rows.append(alike[0] | {"held_out": "mean"} | means)
    report.write("unedited", rows, options.out)


if __name__ == "__main__":
    main()
