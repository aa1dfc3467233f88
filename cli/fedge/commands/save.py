"""`fedge save`, on a board."""

from pathlib import Path

from click import option

from fedge import display
from fedge.commands import PATH, app


@app.command()
@option("--dir", "folder", type=PATH, required=True, metavar="STATE", help="The agent's folder.")
@option("-o", "--output", type=PATH, default="personal.onnx", show_default=True, help="The file to write.")
def save(folder: Path, output: Path) -> None:
    """Write the model that this board serves, its own if it has one, as one ONNX file."""
    from fedge_agent.saving import saved
    from fedge_core.verdict import of_fit

    held = saved(folder, output)
    print(f"wrote {output} ({display.size(output.stat().st_size)}) from release {held.manifest.number}")
    if held.own:
        print(f"this board {of_fit(held.own.fitted)}")
