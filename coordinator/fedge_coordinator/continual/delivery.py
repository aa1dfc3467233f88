"""Deploys a cycle's model as `fedge deploy --detach` would. Exporting takes seconds, so it has a process of its own.

python -m fedge_coordinator.continual.delivery FOLDER RUN PRECISION, which writes why it has failed, if it has
"""

import os
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

from fedge_core.errors import FedgeError
from fedge_core.orphans import end_with_parent
from fedge_core.release import Bounds


def deliver(folder: Path, number: int, int8: bool) -> Future[str]:
    """Gives why the release was not made, or nothing."""
    outcome = Future[str]()
    command = [sys.executable, "-m", __name__, str(folder), str(number), "int8" if int8 else "float32"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}

    def attend() -> None:
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, env=variables, start_new_session=True, check=True)
            outcome.set_result(done.stdout.decode(errors="replace"))
        except (OSError, subprocess.CalledProcessError):
            outcome.set_result("the process that exports it failed; see the coordinator's log")

    Thread(target=attend, daemon=True).start()
    return outcome


if __name__ == "__main__":
    from fedge_coordinator.releases.deploying import deploy_run
    from fedge_coordinator.store import Store

    end_with_parent(1)
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as answer:
        os.dup2(2, 1)  # a model may print
        try:
            with Store(Path(sys.argv[1])) as store:
                deploy_run(store, int(sys.argv[2]), "int8" if sys.argv[3] == "int8" else "float32", Bounds(), ())
        except FedgeError as error:
            answer.write(str(error).partition("\n")[0])
