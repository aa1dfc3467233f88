"""Lays public data sets out as fleets, with a folder for each device, and gives the job for each.

MNIST is by LeCun, Cortes and Burges; the bearing data is from Case Western Reserve University's Bearing Data Center.
"""

import gzip
import wave
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedge_agent.data.samples import Samples
from fedge_core.job_file import value_of

HAPT_JOB = Path(__file__).resolve().parents[1] / "examples" / "hapt" / "job.toml"
IDX = "images-idx3", "labels-idx1"
MNIST_JOB = {
    "name": "mnist",
    "data": {"kind": "arrays", "shape": [1, 28, 28], "classes": list(range(10))},
    "model": {"name": "mlp"},
    "training": {"devices_per_round": 10, "min_devices": 100, "batch_size": 10},
}


def merged(table: dict, *changes: dict) -> dict:
    """A job's table with the keys of these sections added to its own."""
    for change in changes:
        table = table | {name: table.get(name, {}) | keys for name, keys in change.items()}
    return table


def settings_of(written: Iterable[str]) -> dict:
    """From each KEY=VALUE."""
    return {key: value_of(value) for key, _, value in (each.partition("=") for each in written)}


def arrays(*parts: Samples) -> tuple[np.ndarray, np.ndarray]:
    xs, ys = zip(*(samples.take(np.arange(len(samples))) for samples in parts), strict=True)
    return np.concatenate(xs), np.concatenate(ys)


def mnist(source: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """`part` is "train" or "t10k"; `source` holds the four gzipped IDX files."""
    images, labels = (gzip.decompress((source / f"{part}-{kind}-ubyte.gz").read_bytes()) for kind in IDX)
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def mnist_fleet(source: Path, folder: Path, *, iid: bool) -> dict:
    """Returns the job: 100 devices of 600 digits, which if not IID are two shards each (McMahan et al.)."""
    x, y = mnist(source, "train")
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "digits.npz", x=x, y=y)
    return MNIST_JOB | {"simulation": {"partition": "iid" if iid else "shards", "devices": 100}}


def cwru_fleet(source: Path, folder: Path) -> dict:
    """A device for each motor load, the last held out. Returns the job."""
    for path in source.glob("*/*/drive_end.wav"):
        with wave.open(str(path)) as recording:
            values = np.frombuffer(recording.readframes(recording.getnframes()), "<i2")
        load, fault = path.parts[-3:-1]
        (folder / load).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / load / f"{fault}.csv", values, f"%d,{fault}", header="drive_end,label", comments="")
    faults = sorted(path.name for path in (source / "load0").iterdir())
    data = {"channels": ["drive_end"], "classes": faults, "window": 256, "stride": 256}
    return {"name": "cwru", "data": data, "evaluation": {"holdout": ["load3"]}}
