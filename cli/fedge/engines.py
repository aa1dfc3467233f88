"""Tries out the engine that a board's owner has chosen, so that it fails at the start and not in the first round.

python -m fedge.engines ENGINE DEVICE    prints what is really in use, as its last line
"""

import subprocess
import sys
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import json

from fedge_agent.settings import Settings
from fedge_agent.spawning import worker_environment
from fedge_core.errors import FedgeError, first_line

PATIENCE = 300  # seconds; TensorRT builds an engine first


def worker_module(settings: Settings) -> str:
    """What to start as the worker. Raises if that could not run."""
    if (settings.engine, settings.device) != ("onnx", "cpu"):
        tried(settings)
    return "fedge_agent.worker" if settings.engine == "onnx" else "fedge.torch_worker"


def tried(settings: Settings) -> str:
    """Says what computed a trial. It has a process of its own, which takes the engine's memory away with it."""
    if settings.engine == "torch" and not find_spec("torch"):
        raise FedgeError("--engine torch needs PyTorch on this board")
    for kind, file in ("model", settings.model), ("method", settings.method):
        if file and not Path(file).is_file():
            raise FedgeError(f"there is no {kind} file {file}")
    command = [sys.executable, "-m", __name__, settings.engine, settings.device]
    failure = f'the {settings.engine} engine cannot use the device "{settings.device}"'
    try:
        done = subprocess.run(command, cwd="/", env=worker_environment(1), capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        raise FedgeError(f"{failure}: a trial did not end within {PATIENCE} s") from None
    said = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode:
        sys.stderr.write(done.stderr.decode(errors="replace"))  # where a library that does not load is named
        raise FedgeError(f"{failure}: {said or f'a trial ended with status {done.returncode}'}")
    return said


def _try_onnx(device: str) -> str:
    """A provider can load and yet be given nothing to do, so this goes by the runtime's own log of a run."""
    import numpy as np

    from fedge_core import runtime
    from fedge_sim.references import graph_of, products

    reference, wanted = products(), runtime.providers_for(device)[0][0]
    with TemporaryDirectory() as folder:
        session = runtime.open_session(graph_of(reference), device=device, profile=Path(folder, "log"))
        session.run(None, {name: np.zeros(shape, np.float32) for name, shape in reference.shapes.items()})
        events = json.decode(Path(session.end_profiling()).read_bytes())
    ran = Counter(event["args"]["provider"] for event in events if "provider" in event.get("args", ()))
    if not ran[wanted]:
        raise FedgeError(f"{wanted} loads, but left a trial to {' and '.join(ran)}")
    return f"ONNX Runtime {runtime.VERSION} ran {ran[wanted]} of a trial's {ran.total()} operators on {wanted}"


def _try_torch(device: str) -> str:
    """A build for another GPU, or one without its cuDNN, makes tensors and only fails when it computes."""
    import torch

    import_module("fedge_learning.torch_engine")
    weight = torch.ones(2, 2, 3, device=device, requires_grad=True)
    loss = torch.conv1d(torch.ones(1, 2, 8, device=device), weight).sum()
    gradient = torch.autograd.grad(loss, weight)[0].cpu().numpy()  # which fails if it was built for another NumPy
    if (gradient != 6).any():
        raise FedgeError("it got a trial's gradient wrong")
    where = torch.cuda.get_device_name(weight.device) if weight.is_cuda else weight.device.type
    return f"PyTorch {torch.__version__} ran a trial on {where}"


if __name__ == "__main__":
    try:
        print({"onnx": _try_onnx, "torch": _try_torch}[sys.argv[1]](sys.argv[2]))
    except Exception as error:  # the libraries' errors have no closer base class
        print(first_line(error))
        sys.exit(1)
