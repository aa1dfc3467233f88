"""A task keeps to its allowance, and its effort is what was really done."""

from hashlib import sha256

import numpy as np
import pytest

import toys
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.origins import source_of
from fedge_agent.runner import Runner
from fedge_agent.shelf import Shelf
from fedge_agent.work import Work
from fedge_coordinator.programs.preparation import prepare
from fedge_core.messages import Allowance, Effort, Task

ARRAYS = {"kind": "arrays", "shape": [64], "channels": [], "window": None, "stride": None}


class Stopwatch:
    """A step takes 10 ms, scoring a batch 3 ms, and the rest 7 ms."""

    def __init__(self):
        self.graphs, self.has_coded = [], False

    def ran(self, program, graph):
        self.graphs.append(graph)

    def coded(self, program, plan):
        self.has_coded = True

    def seconds(self):
        return (10 * self.graphs.count("step") + 3 * self.graphs.count("score") + 7 * self.has_coded) / 1000


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Two epochs of ten batches."""
    folder, random = tmp_path_factory.mktemp("allowance"), np.random.default_rng(0)
    np.savez(folder / "data.npz", x=random.normal(size=(150, 64)), y=np.arange(150) % 3)
    sections = {"model": {"name": "mlp", "args": {}}, "training": {"epochs": 2}, "evaluation": {"validation": 0}}
    state, blobs = prepare(toys.job(data=ARRAYS, **sections), None, folder)
    runner, shelf, source = (
        Runner(OnnxEngine()),
        Shelf(folder / "shelf", False),
        source_of(str(folder / "data.npz"), folder),
    )

    def run(**allowance):
        hyper, digest, stopwatch = {"lr": 0.1, "clip": 5.0}, sha256(blobs["program"]).digest(), Stopwatch()
        task = Task(1, None, 1, 1, 1, "train", 0, hyper, 0, digest, None, state.model, Allowance(**allowance))
        done = runner.run(Work("pump", task, blobs["program"], [blobs["patch/0"]], None), shelf, source, stopwatch)
        return done, stopwatch.graphs.count("step")

    return run


@pytest.mark.parametrize(
    ("allowance", "steps"),
    [
        ({}, 20),
        ({"work": 0.25}, 5),
        ({"work": 2.0}, 40),
        ({"work": 0.001}, 1),
        ({"milliseconds": 75}, 8),
        ({"milliseconds": 0}, 1),
        ({"work": 0.25, "milliseconds": 75}, 5),
    ],
)
def test_training_stops_at_its_share_or_its_time_and_says_how_far_it_got(train, allowance, steps):
    done, ran = train(**allowance)
    assert (ran, done.result.effort) == (steps, Effort(steps / 20, steps, 10 * steps, 10 * steps + 7))


def test_training_that_ran_out_of_time_gives_the_update_of_that_share(train):
    assert train(milliseconds=75)[0].uploads == train(work=0.4)[0].uploads


def test_an_update_keeps_to_its_size_and_is_still_sent_if_it_cannot(train):
    usual = train()[0].uploads
    assert len(usual) // 8 < len(train(size=len(usual) // 3)[0].uploads) <= len(usual) // 3
    assert train(size=10 * len(usual))[0].uploads == usual
    assert len(train(size=1)[0].uploads) < len(usual) // 3
