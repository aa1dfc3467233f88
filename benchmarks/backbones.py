"""What a backbone costs a board: bytes, memory and CPU time, in a real worker that is capped at its estimated need.

python benchmarks/backbones.py IMAGES [MODEL ...]      IMAGES has a folder of pictures for each class
"""

import re
import shutil
import sys
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import psutil

from fedge import parse_job
from fedge_agent.shelf import Shelf
from fedge_agent.supervisor import Supervisor
from fedge_agent.work import Done, Work, WorkerSettings
from fedge_coordinator.lineage import patch_name
from fedge_coordinator.programs.preparation import prepare
from fedge_core.messages import Task
from fedge_core.plan import BACKBONE, unpack_program

MODELS = "facebook/dinov2-small", "timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"
EACH = 12  # pictures of each of two classes


def measure(name: str, images: Path, folder: Path) -> str:
    classes = sorted(path.name for path in images.iterdir() if path.is_dir())
    data = {"kind": "images", "shape": [3, 224, 224], "classes": classes}
    job = parse_job({"name": "cost", "data": data, "model": {"backbone": name}})
    state, blobs = prepare(job, None, folder / "graphs")
    need = unpack_program(blobs["program"]).needs["onnx"].training
    shelf = Shelf(folder / "shelf", durable=False)
    parts = [part for key, part in blobs.items() if key.startswith(BACKBONE)]
    for part in parts:
        shelf.put(part)

    def add_pictures(start: int) -> None:
        for label in classes[:2]:
            (folder / "data" / label).mkdir(parents=True, exist_ok=True)
            for path in sorted((images / label).iterdir())[start : start + EACH]:
                shutil.copy(path, folder / "data" / label)

    outcomes, before, seconds = SimpleQueue(), set(psutil.Process().children()), []
    settings = WorkerSettings("fedge_agent.worker", str(shelf.folder), str(folder / "data"), str(folder), 1, need)
    supervisor = Supervisor(settings, outcomes.put)
    try:
        # The second task meets new pictures, and the third none.
        for serial, start in enumerate((0, EACH, None), 1):
            if start is not None:
                add_pictures(start)
            task = Task(serial, None, 1, 1, 1, "train", 0, {}, 0, sha256(blobs["program"]).digest(), None, state.model)
            supervisor.start(Work("board", task, blobs["program"], [blobs[patch_name(0)]], None))
            if not isinstance(done := outcomes.get(), Done):
                raise SystemExit(done.reason)
            [worker] = set(psutil.Process().children()) - before
            seconds.append(sum(worker.cpu_times()[:2]) - sum(seconds))
        sizes = dict(re.findall(r"Vm(\w+):\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text()))
    finally:
        supervisor.abort()
    down, each = sum(map(len, parts)) + len(blobs["program"]), (seconds[1] - seconds[2]) / (2 * EACH)
    return (
        f"| `{name}` | {down / 1e6:.1f} | {len(done.uploads) / 1e6:.2f} | {need >> 20} | {int(sizes['HWM']) >> 10} "
        f"| {each:.3f} | {seconds[2]:.2f} |"
    )


if __name__ == "__main__":
    print("| backbone | MB down, once | MB up | MiB asked for | MiB resident | s an image | s for a cached round |")
    print("|---" * 7 + "|")
    for model in sys.argv[2:] or MODELS:
        with TemporaryDirectory() as scratch:
            print(measure(model, Path(sys.argv[1]), Path(scratch)), flush=True)
