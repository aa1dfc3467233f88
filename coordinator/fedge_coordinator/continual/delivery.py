"""Deploys a cycle's model as `fedge deploy --detach` would. Exporting takes seconds, so it has a process of its own.

python -m fedge_coordinator.continual.delivery FOLDER RUN PRECISION, which writes why it has failed, if it has
"""

import sys
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from fedge_coordinator.aside import answering, aside, child
from fedge_core.errors import FedgeError, first_line
from fedge_core.release import Bounds


def deliver(folder: Path, number: int, int8: bool) -> Future[str]:
    """Gives why the release was not made, or nothing."""

    def attend() -> str:
        with suppress(OSError):
            process = child(__name__, str(folder), str(number), "int8" if int8 else "float32")
            output, _ = process.communicate()
            if not process.returncode:
                return output.decode(errors="replace")
        return "the process that exports it failed; see the coordinator's log"

    return aside(attend)


if __name__ == "__main__":
    from fedge_coordinator.releases.deploying import deploy_run
    from fedge_coordinator.store import Store

    with answering() as answer:
        try:
            with Store(Path(sys.argv[1])) as store:
                deploy_run(store, int(sys.argv[2]), "int8" if sys.argv[3] == "int8" else "float32", Bounds(), ())
        except FedgeError as error:
            answer.write(first_line(error).encode(errors="replace"))
