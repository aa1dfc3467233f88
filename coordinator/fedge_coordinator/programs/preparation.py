"""Builds what a new run starts with: its first model, and the compiled program for its devices."""

from functools import partial
from hashlib import sha256
from pathlib import Path

import torch

from fedge_coordinator.lineage import patch_name
from fedge_coordinator.privacy import budget
from fedge_coordinator.programs.drafts import Draft
from fedge_coordinator.programs.freezing import freeze
from fedge_coordinator.programs.inheritance import from_run, job_of
from fedge_coordinator.programs.new_classes import against_forgetting, still_known
from fedge_coordinator.programs.quantizing import calibration_for
from fedge_coordinator.programs.sources import as_blobs
from fedge_coordinator.records import RunState, new_series
from fedge_coordinator.several.preparing import prepare_several
from fedge_core import tensors
from fedge_core.backbone import blob_name, function_digest
from fedge_core.codec import encode_pieces
from fedge_core.errors import JobError
from fedge_core.firsts import with_firsts
from fedge_core.job import Job, Training, guarantees
from fedge_core.plan import GLOBAL, Backbone, Form, pack_program
from fedge_learning.choice import settled
from fedge_learning.forms import require_corners
from fedge_learning.front import BACKBONE, MEAN
from fedge_learning.learner import routines
from fedge_learning.network import Network, in_numpy, in_torch
from fedge_learning.private_recipe import advice
from fedge_learning.routine import Routine
from fedge_learning.source import Source, importing
from fedge_learning.weights import matching, read_weights

MAX_MODEL = 900 << 20  # bytes; SQLite holds a blob of up to a gigabyte
MAX_BATCH_VALUES = 1 << 28


def prepare(asked: Job, earlier: tuple[Path, int] | None, cache: Path) -> tuple[RunState, dict[str, bytes]]:
    guarantees.require(asked)
    asked = against_forgetting(asked, job_of(*earlier) if earlier else None)
    one = partial(_prepare_one, cache=cache)
    return prepare_several(asked, earlier, one) if asked.has_several else one(asked, earlier)


def _prepare_one(asked: Job, earlier: tuple[Path, int] | None, cache: Path) -> tuple[RunState, dict[str, bytes]]:
    job, backbone, cut = freeze(asked, cache) if asked.model.backbone else (settled(asked), None, None)
    if job.training.batch_size * torch.Size(job.data.sample_shape).numel() > MAX_BATCH_VALUES:
        raise JobError(f"a batch would hold more than {MAX_BATCH_VALUES} values; lower training.batch_size")
    source = Source.read(Path(job.model.file)) if job.model.file else None
    with importing(source):
        state, blobs = _prepare(asked, job, source, earlier, cache, backbone, cut.blocks if cut else b"")
    if backbone and cut:
        blobs |= dict(zip(map(blob_name, backbone.parts), cut.parts, strict=True))
    if source:
        blobs |= as_blobs(source)
    return state, blobs


def _prepare(
    asked: Job,
    job: Job,
    source: Source | None,
    earlier: tuple[Path, int] | None,
    cache: Path,
    backbone: Backbone | None,
    blocks: bytes,
) -> tuple[RunState, dict[str, bytes]]:
    network = Network(job, source)
    values = network.tensors() | sum(routines(network, job).values(), Routine()).tensors
    if backbone:
        values[BACKBONE] = torch.tensor(list(function_digest(backbone)), dtype=torch.uint8)
    if blocks:
        values |= in_torch(tensors.load(blocks))
    for number, narrower in enumerate(job.model.narrower, 1):
        try:
            require_corners(network, job, source, narrower)
        except JobError as error:
            raise JobError(f"model.narrower, entry {number}: {error}") from None

    notes = [
        f'training.{key} is ignored: method "{job.training.method}" decides it'
        for key in Training.__struct_fields__
        if key != "method"
        and getattr(asked.training, key) not in (getattr(job.training, key), getattr(Training(), key))
    ]
    parent = None
    if earlier:
        found, mismatches, parent = from_run(network, job, backbone, *earlier)
    else:
        found, mismatches = matching(network, read_weights(Path(job.model.weights))) if job.model.weights else ({}, [])
    values = with_firsts(values | found)

    arrays = in_numpy(values)
    program = Draft(network, job, source, Form(), backbone).program(cache, values)
    layout = program.tensors(GLOBAL)
    if len(model := tensors.to_bytes(arrays, layout)) > MAX_MODEL:
        raise JobError(f"the model takes {len(model) >> 20} MiB, and the limit is {MAX_MODEL >> 20}")
    state = RunState(
        job=job,
        parameters=sum(parameter.numel() for parameter in network.module.parameters()),
        normalizes=job.data.normalize and MEAN not in found,
        notes=(*notes, *mismatches, *advice(job)),
        taught=parent.taught if parent else set(),
        known=still_known(parent, job) if parent else set(),
        earlier=parent.stints if parent else (),
        budget=budget.opened(job, parent),
        series=new_series(),
        model=sha256(model).digest(),
        chain=[None],
    )
    first = encode_pieces({name: network.draws.piece(arrays[name]) for name in layout}, layout)
    blobs = {"program": pack_program(program), "model": model, patch_name(0): first}
    if job.export.calibrate:
        state.calibration, more = calibration_for(network, job, program, values, cache)
        blobs |= more
    return state, blobs
