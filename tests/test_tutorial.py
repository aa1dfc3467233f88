"""The tutorial's commands, as they stand on its page, in one shell."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from brokers import free_port
from fedge import Fleet
from fedge_sim.vibration import CONDITIONS

PAGE = Path(__file__).resolve().parents[1] / "docs/tutorial.md"


def test_the_tutorial_ends_in_predictions_on_the_pump_that_never_trained(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)).replace(":1883", f":{free_port()}")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (tmp_path / "shell.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | {"PATH": path}, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-eu", "-c", script], cwd=tmp_path, **options)
    try:
        assert shell.wait(540) == 0, (tmp_path / "shell.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    status = Fleet(tmp_path / "fleet").status()
    assert status.holdout["accuracy"] > 2 * status.holdout["majority"]
    assert {device.name: device.updates > 0 for device in status.devices} == {
        "pump1": True,
        "pump2": True,
        "pump3": False,
    }
    first = json.loads((tmp_path / "pump3.jsonl").read_text().splitlines()[0])
    assert (first["release"], set(first["probabilities"])) == (1, set(CONDITIONS))
    assert (tmp_path / "pumps.onnx").exists() and (tmp_path / "pumps.card.md").exists()
