"""Turns a job with a backbone into the frozen part that boards are sent, and a job on that part's features.

All that follows, from the survey to the scores, sees only the second job, whose samples are arrays.
"""

import logging
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import torch
from msgspec import Struct, json, msgpack
from msgspec.structs import replace

from fedge_core import tensors
from fedge_core.backbone import PART, cut_up
from fedge_core.disk import read_checked, write_checked
from fedge_core.errors import CompileError, JobError, first_line
from fedge_core.job import Job
from fedge_core.job.model import DETECTOR
from fedge_core.messages import MAX_PARTS
from fedge_core.plan import Backbone, Spec
from fedge_export import frozen
from fedge_learning.backbones import halves, loading
from fedge_learning.backbones.files import WEIGHTS, Files, backbone_files
from fedge_learning.choice import settled
from fedge_learning.network import MODEL

log = logging.getLogger(__name__)

SMALL_SIDE = 96  # pixels


class Cut(Struct, frozen=True):
    """A backbone, cut for one image size."""

    graph: bytes
    layout: dict[str, Spec]
    parts: list[bytes]
    shape: tuple[int, ...]  # of an image's features
    blocks: bytes  # the weights of those that are trained


def freeze(job: Job, cache: Path) -> tuple[Job, Backbone, Cut]:
    """The job that it gives is settled."""
    data, model = job.data, job.model
    if data.kind != "images":
        raise JobError(f'model.backbone takes images, and data.kind is "{data.kind}"')
    if model.unfreeze and (model.name != "auto" or model.args or model.narrower):
        raise JobError(
            "model.unfreeze makes the last blocks the model, so it cannot go with model.name, args or narrower"
        )
    if model.name not in ("auto", "mlp", DETECTOR) and not model.file:
        raise JobError(f'model.name: the head of a backbone is "mlp" or "file.py:Class", and not "{model.name}"')
    if not model.unfreeze:
        _on_features(job, (1,))  # so that a method is refused before anything is fetched
    files = backbone_files(model)
    if data.shape[1] * data.shape[2] < SMALL_SIDE**2:
        log.warning(
            "data.shape is %s; most backbones learnt from [3, 224, 224], and do worse on less", list(data.shape)
        )
    cut = _cached(files, job, cache)
    if model.unfreeze:
        model = replace(model, name="blocks", args={"config": loading.config_of(files), "count": model.unfreeze})
    backbone = Backbone(data, cut.graph, cut.layout, tuple(sha256(part).digest() for part in cut.parts))
    return _on_features(replace(job, model=model), cut.shape), backbone, cut


def _on_features(job: Job, shape: tuple[int, ...]) -> Job:
    """Blocks expect their input as it is."""
    data = replace(job.data, kind="arrays", shape=shape, normalize=job.data.normalize and not job.model.unfreeze)
    try:
        return settled(replace(job, data=data))
    except JobError as error:
        if str(error).startswith('training.method "'):
            raise JobError(
                f"{error} (with model.backbone, a method sees its features as arrays, and no images)"
            ) from None
        raise


def _cached(files: Files, job: Job, cache: Path) -> Cut:
    code = [Path(module.__file__ or "").read_text() for module in (frozen, halves, loading)]
    versions = [*map(version, ("torch", "transformers", "onnxscript"))]
    key = json.encode([files.digest(), job.data.shape, job.model.unfreeze, versions, code])
    path = cache / f"{sha256(key).hexdigest()[:32]}.backbone"
    with suppress(OSError):
        if content := read_checked(path):
            return msgpack.decode(content, type=Cut)
    log.info("quantizing %s", files.name)
    cut = _cut(files, job)
    with suppress(OSError):  # the cache only saves time
        cache.mkdir(0o700, parents=True, exist_ok=True)
        write_checked(path, msgpack.encode(cut), durable=False)
    return cut


@torch.no_grad()
def _cut(files: Files, job: Job) -> Cut:
    if (files.folder / WEIGHTS).stat().st_size > 4 * MAX_PARTS * PART:
        raise files.error(f"is too large: once quantized, a backbone may take {MAX_PARTS} MiB")
    scales, whole = loading.preprocessing(files), loading.pretrained(files)
    trained = halves.LastBlocks(whole, job.model.unfreeze, 1).state_dict() if job.model.unfreeze else {}
    # Rounded to bfloat16, they take half the bytes to send.
    trained = {name: value.bfloat16().float() if value.ndim > 1 else value for name, value in trained.items()}
    blocks = {MODEL + name: value.numpy() for name, value in trained.items() if not name.startswith("head.")}
    module = halves.Frozen(whole, *scales, pools=not trained).eval()
    examples = 255 * torch.rand(3, *job.data.shape, generator=torch.Generator().manual_seed(0))
    try:
        if not (features := module(examples)).numel() or not features.isfinite().all():
            raise ValueError("it gives no features")
    except (RuntimeError, ValueError) as error:
        raise files.error(f"cannot take images of data.shape {list(job.data.shape)}: {first_line(error)}") from None
    try:
        graph, weights = frozen.frozen_graph(module, examples)
    except CompileError as error:
        raise files.error(f"cannot be made into a graph for boards: {error}") from None
    if len(parts := cut_up(weights, layout := tensors.layout_of(weights))) > MAX_PARTS:
        raise files.error(f"is too large: once quantized, a backbone may take {MAX_PARTS} MiB")
    return Cut(graph, layout, parts, tuple(features.shape[1:]), tensors.dump(blocks))
