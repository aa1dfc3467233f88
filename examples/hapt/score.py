"""Score an exported model on HAPT's nine held-out subjects, with ONNX Runtime and nothing of fedge."""

import argparse
import csv
import os
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

# ONNX Runtime reads this as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# These repeat job.toml.
HELD_OUT = [f"subject{number:02}" for number in (2, 4, 9, 10, 12, 13, 18, 20, 24)]
CHANNELS = ["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"]
CLASSES = ["walking", "walking_upstairs", "walking_downstairs", "sitting", "standing", "laying"]
WINDOW = 128
STRIDE = 64


def score(model_path: Path | str, data_path: Path | str) -> tuple[int, int]:
    """The number of held-out windows that the model gets right, and the number of them in all."""
    session = onnxruntime.InferenceSession(Path(model_path).read_bytes(), providers=["CPUExecutionProvider"])
    [model_input] = session.get_inputs()
    correct = total = 0
    for subject in HELD_OUT:
        recordings = sorted(Path(data_path, subject).glob("recording*.csv"))
        if not recordings:
            raise FileNotFoundError(f"{Path(data_path, subject)} has no recordings; run prepare.py first")
        for recording in recordings:
            for activity, windows in runs(recording):
                probabilities = session.run(None, {model_input.name: windows})[0]
                correct += int((probabilities.argmax(axis=1) == CLASSES.index(activity)).sum())
                total += len(windows)
    return correct, total


def runs(recording: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each stretch of one activity, as raw windows of shape [n, channels, window]."""
    with recording.open(newline="") as file:
        for activity, rows in groupby(csv.DictReader(file), key=lambda row: row["activity"]):
            values = np.array([[float(row[channel]) for channel in CHANNELS] for row in rows], np.float32)
            starts = range(0, len(values) - WINDOW + 1, STRIDE)
            if activity and starts:
                yield activity, np.array([values[start : start + WINDOW].T for start in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the file written by fedge export")
    parser.add_argument("data", type=Path, nargs="?", default=Path("data"), help="prepare.py's output (default: data)")
    arguments = parser.parse_args()
    try:
        correct, total = score(arguments.model, arguments.data)
    except OSError as error:
        sys.exit(str(error))
    print(f"accuracy {correct / total:.2%} ({correct} of {total} windows, {len(HELD_OUT)} held-out subjects)")


if __name__ == "__main__":
    main()
