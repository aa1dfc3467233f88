"""The part of the Python API that shows a fleet. None of it changes one, or needs its coordinator."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from fedge_coordinator.dashboard.access import PLACE
from fedge_coordinator.store import Store
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError

if TYPE_CHECKING:
    from fedge_coordinator.dashboard.hosting import Dashboard
    from fedge_coordinator.dashboard.view import Viewer


class Showing:
    dir: Path

    def dashboard(self, listen: str | int = PLACE) -> "AbstractContextManager[Dashboard]":
        """Serves the live page at `[HOST:]PORT` for the length of a `with` block, which is given its `url`."""
        from fedge_coordinator.dashboard.hosting import hosted

        return hosted(self.dir, str(listen))

    def report(self, output: Path | str, run: int | None = None, *, comparison: bool = False) -> Path:
        """Write the dashboard's view of a run, or of the folder's comparison, as one HTML file."""
        from fedge_coordinator.dashboard.page import page

        if comparison and run is not None:
            raise FedgeError("give --run or --comparison, and not both")
        output, viewer = _writable(output, ".html", ".htm"), self._viewer()
        view = viewer.comparison() if comparison else viewer.default() if run is None else viewer.fleet(run)
        write_atomically(output, page(view), private=False)
        return output

    def history_csv(self, output: Path | str | None = None, run: int | None = None) -> str:
        """A row for each finished phase. In the file, a byte-order mark tells Excel that it is UTF-8."""
        from fedge_coordinator.dashboard.history import history_csv

        text = history_csv(self.dir, run)
        if output:
            write_atomically(_writable(output, ".csv"), text.encode("utf-8-sig"), private=False)
        return text

    def metrics(self) -> str:
        """What the dashboard's /metrics serves."""
        from fedge_coordinator.dashboard.prometheus import exposition

        return exposition(self._viewer().fleet(None)).decode()

    def _viewer(self) -> "Viewer":
        from fedge_coordinator.dashboard.view import Viewer

        require_something(self.dir)
        return Viewer(self.dir)


def require_something(folder: Path) -> None:
    """Raises unless it holds a fleet or a comparison."""
    from fedge_coordinator.comparison.sheet import JSON

    if not (folder / JSON).exists():
        with Store(folder):
            pass


def _writable(output: Path | str, *endings: str) -> Path:
    """The ending keeps a slip from overwriting a job, a model or the store."""
    if (path := Path(output)).is_dir() or not path.parent.is_dir() or path.suffix.lower() not in endings:
        raise FedgeError(f"cannot write {path}: name a file that ends in {endings[0]}, in a folder that exists")
    return path
