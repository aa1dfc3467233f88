"""A ledger for a model of two numbers, and updates to add to it."""

from types import SimpleNamespace

import numpy as np

import toys
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.programs.variants import Variant
from fedge_coordinator.records import Member, Phase, RunState
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.pacing import Slot
from fedge_core.codec import encode_pieces
from fedge_core.codings import Exact
from fedge_core.messages import Effort, Result
from fedge_core.pieces import Whole
from fedge_core.plan import Plan, Program, Upload
from fedge_core.tensors import layout_of

MODEL = {"model/w": np.array([1, 1], "f")}
UNGUARDED = {"clip": 0, "weight": 0}
PLAN = Plan((), (Upload("model/w", Exact(), "mean", "update", "train"),))
PROGRAM = Program(toys.job(), None, (), layout_of(MODEL), {"train": PLAN}, {}, {})


def ledger(lr=lambda round: 0.1, fair_share=0.0, weights=None, aggregation=None, **updates):
    """In round 10, with so many earlier updates from each device."""
    members = {name: Member(name, credit=count) for name, count in updates.items()}
    job = toys.job(training={"schedule": "paced"}, aggregation=UNGUARDED if aggregation is None else aggregation)
    state = RunState(job=job, parameters=2, normalizes=False, series=0, model=b"", chain=[], members=members, round=9)
    state.fair_share, state.phase = fair_share, Phase("train", 10)
    learner = SimpleNamespace(hyper=lambda round: {"lr": lr(round)}, weighs=bool(weights), weigh=lambda *_: weights)
    learner.metrics = lambda _: {}
    return Ledger(state, PROGRAM, MODEL, learner)


def add(ledger, name, change, samples=10, work=1.0, round=10, base=MODEL):
    assignment = Assignment(1, round, "train", base, Slot(), 0, 0, variant=Variant(b"", b"", PROGRAM))
    trained = encode_pieces({"model/w": Whole(base["model/w"] + np.array(change, "f"))}, PROGRAM.layout)
    ledger.add(name, assignment, Result(1, {"train": samples}, (), Effort(work)), trained)


def closed(book):
    book.close()
    return book.totals("train")
