"""Lays out and compiles a run's variants: smaller batches, then frozen early layers, then narrower models."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import json, msgpack
from msgspec.structs import replace
from torch.nn.modules.batchnorm import _BatchNorm

from fedge_coordinator.programs import footprint
from fedge_coordinator.programs.drafts import Draft
from fedge_coordinator.programs.sources import stored_source
from fedge_coordinator.programs.variants import Lacking, Rung, Stock, Wish
from fedge_core.errors import FedgeError, JobError
from fedge_core.job import Job
from fedge_core.plan import Form, Needs, Program, pack_program
from fedge_learning.forms import layers_in_order, narrowings, require_corners
from fedge_learning.network import Network
from fedge_learning.source import blamed_on_model, importing

log = logging.getLogger(__name__)

NORM_BATCH = 8  # the fewest samples that batch norm is given to take its statistics from
WORTH = 1 << 20  # bytes that a smaller batch must save


class Ladder:
    """It builds the model again from the source that the run has stored."""

    def __init__(self, job: Job, blobs: Mapping[str, bytes], cache: Path) -> None:
        self._job, self._cache, self._stock = job, cache, Stock(blobs)
        self._main = self._stock.main.program
        self._source = stored_source(job, blobs)
        with importing(self._source):
            self._network = Network(self._job, self._source)
            self._network.require(self._main.behaviour)

    def supply(self, wish: Wish) -> dict[str, bytes]:
        """The blobs without which a variant cannot be chosen for this wish."""
        made: dict[str, bytes] = {}
        while True:
            try:
                with suppress(FedgeError):  # that none fits is an answer too
                    self._stock.choice(wish)
                return made
            except Lacking as lacking:
                blob = self._packed(lacking.form) if lacking.form else msgpack.encode(self.rungs())
                made[lacking.name] = self._stock.blobs[lacking.name] = blob

    def rungs(self) -> list[Rung]:
        size, rungs = self._job.training.batch_size, []
        with importing(self._source), blamed_on_model("the model cannot be cut down for a small board", self._source):
            swell = footprint.swell(self._main, self._draft(Form()).activations)
            for form, change in self._families():
                try:
                    draft, last = self._draft(form), None
                except JobError:  # a method may need more to train than that form leaves
                    continue
                for parts in self._parts():
                    batch = -(-size // parts)
                    guess = footprint.guessed(draft.outline, draft.activations, batch, swell)
                    if last and not _saves(guess, last):
                        continue
                    changes = filter(None, (change, f"batches of {batch}" if parts > 1 else ""))
                    rungs.append(Rung(replace(form, parts=parts), ", ".join(changes), last := guess))
        return rungs[1:]

    def program(self, form: Form) -> Program:
        with importing(self._source), blamed_on_model("the model fails", self._source):
            return self._draft(form).program(self._cache)

    def _packed(self, form: Form) -> bytes:
        try:
            return pack_program(self.program(form))
        except FedgeError as error:
            log.warning("a variant for small boards is left out: %s", error)
            return b""

    def _draft(self, form: Form) -> Draft:
        return Draft(self._network, self._job, self._source, form, self._main.backbone)

    @property
    def _descends(self) -> bool:
        return any(stage.trains for stage in self._main.plans["train"].stages)

    def _parts(self) -> list[int]:
        size, network = self._job.training.batch_size, self._network
        couples = network.statistics or any(isinstance(layer, _BatchNorm) for layer in network.module.modules())
        least = NORM_BATCH if couples and self._descends else 1
        batches = [-(-size >> halvings) for halvings in range((size - 1).bit_length() + 1)]
        return [-(-size // batch) for batch in batches if batch >= min(least, size)]

    def _families(self) -> Iterator[tuple[Form, str]]:
        yield Form(), ""
        if not self._descends:
            return
        layers = layers_in_order(self._network, self._job)
        for count in sorted({len(layers) // 4, len(layers) // 2, 3 * len(layers) // 4} - {0}):
            frozen = tuple(name for layer in layers[:count] for name in layer)
            yield Form(frozen=frozen), f"first {count} of {len(layers)} layers frozen"
        for narrower in narrowings(self._job):
            try:
                require_corners(self._network, self._job, self._source, narrower)
            except JobError:  # only a built-in model's, as a job's own were checked when it was submitted
                continue
            changes = (f"{key} = {json.encode(value).decode()}" for key, value in narrower.items())
            yield Form(narrower=narrower), "narrowed to " + ", ".join(changes)


def _saves(smaller: Needs, larger: Needs) -> bool:
    return any(
        max(larger[engine].training - need.training, larger[engine].scoring - need.scoring) >= WORTH
        for engine, need in smaller.items()
    )
