"""`fedge export`."""

from pathlib import Path
from typing import Any

from click import IntRange, option

from fedge import display
from fedge.api import Fleet
from fedge.commands import FLEET, PATH, RUN, app


@app.command()
@FLEET
@option("-o", "--output", type=PATH, default="model.onnx", show_default=True, help="The file to write.")
@RUN
@option("--model", metavar="NAME", help="One of the run's models, if it has several [default: all, as OUTPUT-NAME].")
@option("--int8", is_flag=True, help="Quantize it, as the run's devices calibrated and scored it.")
@option("--float16", is_flag=True, help="Halve it, for GPUs.")
@option("--batch", type=IntRange(1), metavar="N", help="Fix its batch size, for TensorRT and NPU toolchains.")
def export(fleet: Fleet, output: Path, run: int | None, model: str | None, **options: Any) -> None:
    """Write a run's model as one checked ONNX file, with a model card beside it."""
    from fedge.card import path_of

    if model is None:
        paths = [*fleet.export_all(output, run, **options).values()]
    else:
        paths = [fleet.export(output, run, model=model, **options)]
    for path in paths:
        print(f"wrote {path} ({display.size(path.stat().st_size)}) and {path_of(path)}")
