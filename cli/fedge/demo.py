"""`fedge demo`: synthetic machines, each with a real agent process, train one model over the embedded broker."""

import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from threading import Event, Thread

from fedge import display
from fedge.api import Fleet
from fedge_coordinator.records import Watcher
from fedge_core.errors import FedgeError
from fedge_core.tensors import generator
from fedge_sim.vibration import CHANNELS, CONDITIONS, LABEL, write_recording

log = logging.getLogger(__name__)

MACHINES = tuple(f"machine{number}" for number in range(1, 8))
UNSEEN = MACHINES[-1]
JOB = f"""\
# Tells a machine's condition from its vibration. The demo's data is synthetic.
name = "demo"

[data]
kind = "timeseries"
channels = {list(CHANNELS)}
label = "{LABEL}"
classes = {list(CONDITIONS)}
window = 128

[model]
name = "cnn1d"

[training]
rounds = 30
min_devices = {len(MACHINES) - 1}

[evaluation]
holdout = ["{UNSEEN}"]
"""


def demo(folder: Path | None, watcher: Watcher) -> list[str]:
    """Returns the closing report. The default folder is the first free one of fedge-demo, fedge-demo-2 and so on."""
    if folder is None:
        names = (Path("fedge-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
        folder = next(name for name in names if not name.exists())
    elif folder.exists() and any(folder.iterdir()):
        raise FedgeError(f"{folder} is not empty; the demo needs a folder of its own")
    log.info("making synthetic vibration data for %d machines in %s; %s never trains", len(MACHINES), folder, UNSEEN)
    for name in MACHINES:
        write_recording(folder / "data" / name / "vibration.csv", generator("demo", name))
    (folder / "job.toml").write_text(JOB)

    fleet, stop, ended = Fleet(folder / "fleet"), Event(), list[str]()
    with ExitStack() as agents:

        def start_agents() -> None:
            log.info("starting an agent process for each machine")
            for name in MACHINES:
                agent = _start_agent(folder, name, fleet.enroll(name))
                agents.callback(agent.wait)
                agents.callback(agent.terminate)
                Thread(target=mind, args=(name, agent), daemon=True).start()

        def mind(name: str, agent: subprocess.Popen[bytes]) -> None:
            agent.wait()
            ended.append(name)
            stop.set()

        status = fleet.coordinate(
            folder / "job.toml", listen="127.0.0.1:0", once=True, stop=stop, ready=start_agents, watcher=watcher
        )
        if status.state != "done":
            raise FedgeError(
                f"an agent ended early; see {folder / 'agents' / ended[0]}.log" if ended else status.detail
            )

    log.info("exporting the model")
    model, sent = fleet.export(folder / "model.onnx"), status.bytes_up + status.bytes_down
    return [
        f"Accuracy on {UNSEEN}, which never trained: {status.holdout['accuracy']:.1%}",
        f"Bytes exchanged: {display.size(sent)}, against {display.size(status.bytes_float32)} as float32 "
        f"({status.bytes_float32 / sent:.0f} times fewer)",
        f"Model: {model} ({display.size(model.stat().st_size)})",
        "The data is synthetic, so this shows the system at work, and says nothing of accuracy on real machines.",
        "",
        f"Next: fedge predict {model} {folder / 'data' / UNSEEN}",
        f"      fedge status --dir {fleet.dir}",
    ]


def _start_agent(folder: Path, name: str, token: str) -> subprocess.Popen[bytes]:
    state = folder / "agents" / name
    state.mkdir(parents=True, mode=0o700)
    command = [sys.executable, "-m", "fedge", "agent", f"--data={folder / 'data' / name}", f"--dir={state}"]
    with state.with_suffix(".log").open("wb") as output:
        return subprocess.Popen(command, env=os.environ | {"FEDGE_TOKEN": token}, stdout=output, stderr=output)
