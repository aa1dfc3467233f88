"""Images of a red disc and a blue bar on grey, with their masks."""

import numpy as np
from PIL import Image

from fedge import parse_job

CLASSES = ["ground", "disc", "bar"]
COLOURS = np.array([[120, 120, 120], [220, 40, 40], [40, 60, 220]])


def scene(seed, height=36, width=48):
    """The pixels, and each one's class."""
    random, (y, x) = np.random.default_rng(seed), np.indices((height, width)) / np.array([height, width])[:, None, None]
    mask, (top, left, bar) = np.zeros((height, width), np.uint8), random.uniform(0.15, 0.85, 3)
    mask[abs(x - bar) < 0.1] = 2
    mask[(y - top) ** 2 + (x - left) ** 2 < 0.06] = 1
    return (COLOURS[mask] + random.normal(0, 10, (height, width, 3))).clip(0, 255).astype(np.uint8), mask


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def write_device(folder, seed, count=20, paint=lambda mask: mask):
    for number in range(count):
        pixels, mask = scene(1000 * seed + number)
        save(folder / "images" / f"{number}.jpg", pixels, quality=95)
        save(folder / "masks" / f"{number}.png", paint(mask))
    return folder


def job(**sections):
    table = {
        "name": "shapes",
        "data": {"kind": "images", "task": "segmentation", "shape": [3, 18, 24], "classes": CLASSES},
        "model": {"args": {"widths": [8, 8]}},
        "training": {"rounds": 8, "epochs": 3, "lr": 0.01, "schedule": "sync"},
    }
    return parse_job(table | {name: table.get(name, {}) | keys for name, keys in sections.items()})
