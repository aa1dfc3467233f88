"""The forms of a run's program, from the job's own down to the one that takes the least memory.

The ladder of forms is laid out when the first device needs it, and a rung is compiled when it first looks like fitting.
Both are stored with the run, so a device is given the same program after a restart.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import inf
from typing import NamedTuple

from msgspec import Struct, msgpack

from fedge_core.errors import FedgeError
from fedge_core.plan import EngineName, Form, Needs, Program, unpack_program

LADDER, VARIANT = "ladder", "variant/"


@dataclass(frozen=True)
class Variant:
    digest: bytes
    packed: bytes
    program: Program
    change: str = ""  # how it differs from the job's own, for the operator


class Rung(Struct, frozen=True):
    form: Form
    change: str
    guesses: Needs  # on the low side, made without compiling


class Wish(NamedTuple):
    """All that the choice of a device's variant goes by."""

    memory: int | None  # bytes that its worker may take
    setbacks: int  # times that it has run out all the same
    trains: bool
    engine: EngineName
    threads: int

    def size(self, needs: Needs) -> int:
        need = needs.get(self.engine) or needs["torch"]  # a board with the wrong engine says so itself
        return (need.training if self.trains else need.scoring) + max(0, self.threads - 1) * need.thread


class Lacking(Exception):
    """A blob that has yet to be made: a form's program, or with no form the ladder."""

    def __init__(self, name: str, form: Form | None) -> None:
        self.name, self.form = name, form


class Stock:
    """What has been made so far, and the choice from it. An empty blob stands for a form that cannot be compiled."""

    def __init__(self, blobs: Mapping[str, bytes]) -> None:
        self.blobs = {name: data for name, data in blobs.items() if name.startswith((LADDER, VARIANT))}
        self.main = _variant(blobs["program"], "")
        self._unpacked: dict[int, Variant | None] = {}

    @cached_property
    def rungs(self) -> list[Rung]:
        """Below the job's own program, the least harmful first."""
        return msgpack.decode(self._blob(LADDER, None), type=list[Rung])

    def choice(self, wish: Wish) -> Variant:
        """Raises `Lacking`, or a `FedgeError` that says why none fits."""
        variant = self._first(wish, inf if wish.memory is None else wish.memory)
        if variant and not wish.setbacks:
            return variant
        by_size = sorted(self._numbers(wish), key=lambda number: wish.size(self.rungs[number].guesses))
        last = next(filter(None, map(self._at, by_size)), self.main)
        smallest = min(self.main, last, key=lambda variant: wish.size(variant.program.needs))
        least, goal = wish.size(smallest.program.needs), "train" if wish.trains else "score"
        if not variant and least > (memory := wish.memory or 0):
            job, own_model = self.main.program.job, self.main.program.source
            offered = not wish.trains or job.model.narrower or job.privacy.secure_aggregation or not own_model
            raise FedgeError(
                f"its worker may take {memory >> 20} MiB, and needs at least {-(-least >> 20)} to {goal} this model; "
                "raise the agent's --memory, or " + ("choose a smaller model" if offered else "set model.narrower")
            )
        variant = variant or smallest
        # The estimate has missed something on this board, so each setback halves what is taken beyond the least.
        for _ in range(wish.setbacks):
            if (taken := wish.size(variant.program.needs)) <= least:
                raise FedgeError(
                    f"it ran out of memory, and there is no smaller way to {goal} this model; "
                    "raise the agent's --memory, or choose a smaller model"
                )
            variant = self._first(wish, (taken + least) // 2) or smallest
        return variant

    def _numbers(self, wish: Wish) -> list[int]:
        """What few devices train would be in a masked sum of those few."""
        partial = wish.trains and not self.main.program.job.privacy.secure_aggregation
        return [number for number, rung in enumerate(self.rungs) if partial or not rung.form.partial]

    def _first(self, wish: Wish, memory: float) -> Variant | None:
        if wish.size(self.main.program.needs) <= memory:
            return self.main
        likely = (self._at(number) for number in self._numbers(wish) if wish.size(self.rungs[number].guesses) <= memory)
        return next((variant for variant in likely if variant and wish.size(variant.program.needs) <= memory), None)

    def _at(self, number: int) -> Variant | None:
        if number not in self._unpacked:
            packed = self._blob(f"{VARIANT}{number}", self.rungs[number].form)
            self._unpacked[number] = _variant(packed, self.rungs[number].change) if packed else None
        return self._unpacked[number]

    def _blob(self, name: str, form: Form | None) -> bytes:
        if name not in self.blobs:
            raise Lacking(name, form)
        return self.blobs[name]


# Given the blobs that there are, it makes all the others that the choice for a wish takes, or fails with a FedgeError.
Workshop = Callable[[Mapping[str, bytes], Wish], Future[dict[str, bytes]]]


class Variants:
    """A run's stock, which the workshop adds to, for one wish at a time."""

    def __init__(self, blobs: Mapping[str, bytes], workshop: Workshop) -> None:
        self._stock, self._workshop = Stock(blobs), workshop
        self.main = self._stock.main
        self._order: tuple[Wish, Future[dict[str, bytes]]] | None = None
        self._failures: dict[Wish, str] = {}
        self._unsaved: dict[str, bytes] = {}

    def fitting(
        self, memory: int | None, setbacks: int, trains: bool = True, engine: EngineName = "onnx", threads: int = 1
    ) -> Variant | None:
        """None if it is not ready: ask again once `arrived`. A `FedgeError` says why none fits."""
        wish = Wish(memory, setbacks, trains, engine, threads)
        try:
            return self._stock.choice(wish)
        except Lacking:
            if wish in self._failures:
                raise FedgeError(self._failures[wish]) from None
        if self._order:
            return None
        self._order = wish, self._workshop(self._stock.blobs, wish)
        return self.fitting(*wish) if self.arrived() else None

    def arrived(self) -> bool:
        """Whether the workshop has finished an order since this was last asked."""
        if not self._order or not self._order[1].done():
            return False
        (wish, order), self._order = self._order, None
        try:
            self._unsaved |= order.result()
            self._stock.blobs |= order.result()
        except FedgeError as error:
            self._failures[wish] = f"it is short of memory, and no smaller variant could be made: {error}"
        return True

    def unsaved(self) -> dict[str, bytes]:
        """Blobs that have been made since this was last asked, for the next checkpoint."""
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def all_partial(self, changes: Iterable[str]) -> bool:
        """Whether each of the variants with these `change`s leaves part of the model untrained."""
        if LADDER not in self._stock.blobs:
            return False
        partial = {rung.change for rung in self._stock.rungs if rung.form.partial}
        return partial.issuperset(changes)


def only(program: bytes) -> Variants:
    """A device that is too small for this program is told so."""
    return Variants({"program": program, LADDER: msgpack.encode([])}, lambda *_: Future())


def _variant(packed: bytes, change: str) -> Variant:
    return Variant(sha256(packed).digest(), packed, unpack_program(packed), change)
