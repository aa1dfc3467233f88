"""Copies the model that a board serves out of its folder, whether or not its agent is running."""

from pathlib import Path

from fedge_agent.releases import LINK, RECORD, Held, Releases
from fedge_agent.state import IDENTITY, StateFolder
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError


def saved(folder: Path, output: Path) -> Held:
    if not (folder / IDENTITY).exists() or not (identity := StateFolder(folder).identity()):
        raise FedgeError(f"{folder} is not an agent's folder; on the coordinator, use `fedge export`")
    if output.parent.resolve() / output.name == folder.resolve() / LINK:
        raise FedgeError(f"{output} is the agent's link to what it serves; give -o another name")
    releases = Releases(folder, identity.token.coordinator) if (folder / RECORD).exists() else None
    if not releases or not (held := releases.holdings().serving):
        raise FedgeError(f"the agent in {folder} serves no release; `fedge deploy` one from the coordinator")
    if (content := releases.shelf.get(held.model)) is None:
        raise FedgeError("the agent changed its model just now; try again")
    write_atomically(output, content, private=False)
    return held
