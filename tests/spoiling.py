"""Makes devices send bad results: each is made as usual, and spoilt on its way out."""

from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from fedge_agent.patching import current_model, packed_program
from fedge_agent.runner import Runner
from fedge_agent.work import Done
from fedge_core.codec import decode_pieces, encode_pieces
from fedge_core.pieces import Whole, applied
from fedge_core.plan import unpack_program
from fedge_core.tensors import layout_of


def patched(way_of):
    """`way_of` a device's name and its task is "none", "shape", "samples=N", or "PART*FACTOR" for tensors so named."""
    honest = Runner.run

    def run(self, work, shelf, *others):
        done, way = honest(self, work, shelf, *others), way_of(work.device, work.task)
        if way == "none" or not isinstance(done, Done):
            return done
        if way.startswith("samples="):
            samples = done.result.samples | {"train": int(way.removeprefix("samples="))}
            return replace(done, result=replace(done.result, samples=samples))
        program = unpack_program(packed_program(work, shelf))
        plan, model = program.plans[work.task.plan], current_model(work, program, shelf)
        layout, codings = plan.upload_layout(program.layout), {upload.tensor: upload.coding for upload in plan.uploads}
        start = {name: np.zeros(spec.shape, spec.dtype) for name, spec in layout.items()} | model
        values = applied(decode_pieces(done.uploads, layout), start, codings)
        values = {name: _spoilt(name, values[name], start[name], way) for name in layout}
        pieces = {name: Whole(value) for name, value in values.items()}
        return replace(done, uploads=encode_pieces(pieces, layout_of(values)))

    return patch.object(Runner, "run", run)


def _spoilt(name, value, start, way):
    if way == "shape":
        return np.append(value, value.flat[0])
    part, _, factor = way.partition("*")
    if part not in name or value.dtype.kind != "f":
        return value
    with np.errstate(all="ignore"):
        return np.asarray(start + float(factor) * (value - start), value.dtype)
