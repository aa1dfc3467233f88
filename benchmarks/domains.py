"""The four benchmarks with domains to leave out: for each, its job, its data's folder and its folds."""

from pathlib import Path

import numpy as np
from PIL import Image

import datasets
from datasets import HAPT_JOB
from fedge import Job, load_job, parse_job

NAMES = "hapt", "cwru", "digits", "pacs"
ANGLES = range(0, 76, 15)


def benchmark(name: str, data: Path, scratch: Path) -> tuple[Job, Path, dict[str, list[str]]]:
    """`scratch` keeps what is made from `data`."""
    if name == "hapt":
        job = load_job(HAPT_JOB)
        return job, data / name, {"holdout": list(job.evaluation.holdout)}
    folder = _rotated_digits(data / "mnist", scratch / "rotated") if name == "digits" else data / name
    domains = sorted(path for path in folder.iterdir() if path.is_dir())
    classes = sorted(path.name for path in domains[0].iterdir())
    table = {
        # As `fedge init` writes it.
        "cwru": {
            "data": {"channels": ["channel1"], "rate": 12000, "window": 2048, "stride": 512}
            | {"label_from": "folder", "classes": classes},
            "model": {"name": "cnn1d", "mel_bands": 64},
        },
        "digits": {
            "data": {"kind": "arrays", "shape": [1, 28, 28], "classes": list(range(10))},
            "model": {"name": f"{Path(__file__).with_name('digits_net.py')}:net"},
            "training": {"rounds": 120},
        },
        "pacs": {
            "data": {"kind": "images", "shape": [3, 224, 224], "classes": classes},
            "model": {"backbone": "facebook/dinov2-small"},
        },
    }[name]
    return parse_job({"name": name} | table), folder, {path.name: [path.name] for path in domains}


def _rotated_digits(source: Path, folder: Path) -> Path:
    """As Ghifary et al. (2015): the first 100 of each digit, and the same 1,000 again at each angle."""
    if not folder.exists():
        x, y = datasets.mnist(source, "train")
        chosen = np.sort(np.concatenate([np.flatnonzero(y == digit)[:100] for digit in range(10)]))
        for angle in ANGLES:
            turned = [Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR) for image in x[chosen, 0]]
            (folder / f"{angle:02}").mkdir(parents=True)
            np.savez(folder / f"{angle:02}" / "digits.npz", x=np.stack(turned)[:, None], y=y[chosen])
    return folder
