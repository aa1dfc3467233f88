"""The command that runs an exported model."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from click import Choice, argument, option
from msgspec.structs import replace

from fedge import inference
from fedge.commands import PATH, app, print_lines
from fedge_agent.origins import is_live

UNKNOWN_HELP = 'Mark input that is unlike the training data, or also answer "unknown" for it [default: mark].'


@app.command()
@argument("model", type=PATH)
@argument("input")
@option("--unknown", type=Choice(["mark", "answer"]), default="mark", help=UNKNOWN_HELP)
@option("--device", default="cpu", show_default=True, help="Or cuda or tensorrt; it never falls back to the CPU.")
@option("--masks", type=PATH, metavar="FOLDER", help="Write a segmenter's masks here, as PNG at each image's size.")
def predict(model: Path, input: str, unknown: Literal["mark", "answer"], device: str, masks: Path | None) -> None:
    """Run an exported model on a file, a folder, a sensor or a camera.

    Prints a line of JSON for each window or sample.
    """
    from fedge_agent.serving.answers import encoded

    found = inference.predict(model, input, unknown=unknown, device=device, masks=masks)
    lines = (encoded(replace(each, mask=None) if each.mask else each).decode() for each in found)
    if not is_live(input):
        print_lines(lines)
        return
    with suppress(KeyboardInterrupt):
        for line in lines:
            print(line, flush=True)
