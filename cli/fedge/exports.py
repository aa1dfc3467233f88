"""Writes a run's models as ONNX files, each with its card."""

from pathlib import Path

from fedge_coordinator import enrolment
from fedge_coordinator.releases import fitness
from fedge_coordinator.several.parts import parts_of
from fedge_coordinator.store import Store
from fedge_core.disk import require_place, write_atomically
from fedge_core.errors import FedgeError, listed


def write(
    folder: Path,
    output: Path,
    run: int | None,
    int8: bool,
    float16: bool,
    batch: int | None,
    model: str | None,
    *,
    every: bool,
) -> dict[str, Path]:
    """Nothing is written until all have been made."""
    if int8 and float16:
        raise FedgeError("give --int8 or --float16, and not both")
    require_place(output)
    with Store(folder) as store:
        enrolment.refuse_gateway(store)
        whole, stored = fitness.exportable(store, run, int8=int8, model=model)
    parts = parts_of(whole, stored, model)
    if whole.models and model is None and not every:
        raise FedgeError(f"run {whole.number} has the models {listed([*parts])}; name one, or call `export_all`")

    from fedge import card
    from fedge_coordinator.releases.exporting import exported

    paths = {name: output.with_stem(f"{output.stem}-{name}") if name and every else output for name in parts}
    files = {}
    for name, (state, blobs) in parts.items():
        content = files[paths[name]] = exported(
            state, blobs, "int8" if int8 else "float16" if float16 else "float32", batch
        )
        files[card.path_of(paths[name])] = card.card(state, content, paths[name].name).encode(errors="replace")
    for path, content in files.items():
        write_atomically(path, content, private=False)
    return paths
