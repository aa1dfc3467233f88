"""A task's program and model, from what came with it and what is on the shelf. Each is checked against its hash."""

from fedge_agent.shelf import Shelf, shelved
from fedge_agent.work import Work
from fedge_core import tensors
from fedge_core.codec import decode_pieces
from fedge_core.codings import Statistic
from fedge_core.errors import PeerError
from fedge_core.pieces import applied
from fedge_core.plan import GLOBAL, Program
from fedge_core.tensors import Tensors


def packed_program(work: Work, shelf: Shelf) -> bytes:
    if work.program and shelf.put(work.program, replaceable=True) != work.task.program:
        raise PeerError("the program does not match its hash")
    return work.program or shelved(shelf, work.task.program)


def current_model(work: Work, program: Program, shelf: Shelf) -> Tensors:
    layout, task = program.tensors(GLOBAL), work.task
    if task.base == task.model:
        return tensors.from_bytes(shelved(shelf, task.base), layout)
    content = bytearray(shelved(shelf, task.base) if task.base else sum(map(tensors.padded_size, layout.values())))
    model = tensors.from_bytes(content, layout)  # type: ignore[arg-type]
    variances = {coding.variance for coding in program.downlink.values() if isinstance(coding, Statistic)}
    for patch in work.patches:
        # In place, and so a tensor at a time. A statistic's steps are in units of the variance before the patch.
        before = model | {name: model[name].copy() for name in variances}
        for name, piece in decode_pieces(patch, layout).items():
            model[name][...] = applied({name: piece}, before, program.downlink)[name]
    if shelf.put(content, replaceable=True) != task.model:  # type: ignore[arg-type]
        raise PeerError("the model, once patched, does not match its hash")
    return model
