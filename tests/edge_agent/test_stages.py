"""What a board holds to without its owner's consent, however a plan labels its uploads."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import toys
from fedge_agent.stages import Stages
from fedge_agent.stopwatch import RealStopwatch
from fedge_agent.work import Failed
from fedge_coordinator.programs.drafts import Draft
from fedge_core.account import Budget
from fedge_core.errors import FedgeError
from fedge_core.messages import Allowance
from fedge_core.plan import Form, Plan, Stage
from fedge_learning.choice import settled
from fedge_learning.network import Network
from fedge_learning.torch_engine import TorchEngine
from forged import SIZE, Board, sent


def copy(tensors):
    return {"local/loot": np.full(SIZE, tensors["batch/x"].max(), np.float32)}


@pytest.mark.parametrize(("count", "leaves"), [(9, 0), (10, 7)])
def test_a_few_samples_cannot_leave_under_the_name_of_another_split(tmp_path, count, leaves):
    board = Board(tmp_path, copy, validation=count)
    assert sent(board.run(board.work(stages=(Stage("g", "validation"),))))["local/loot"][0] == leaves


def test_a_batch_does_not_outlast_its_fold(tmp_path):
    board = Board(tmp_path, copy)
    assert isinstance(board.run(board.work(stages=(Stage("g", "train"), Stage("g")))), Failed)


@pytest.mark.parametrize("allowance", [Allowance(work=1e-6), Allowance(milliseconds=0)])
def test_no_allowance_cuts_an_update_down_to_fewer_than_ten_samples(tmp_path, allowance):
    board, job = (
        Board(tmp_path, lambda _: {"local/loot": np.sort(np.random.rand(SIZE))}),
        toys.job(training={"batch_size": 3}),
    )
    assert board.run(board.work(job=job, allowance=allowance)).result.effort.steps == 4


def test_the_torch_engine_refuses_a_plan_that_was_given_other_labels(tmp_path):
    job = settled(toys.job(training={"method": "feddg"}, model={"engine": "torch"}))
    program = Draft(Network(job, None), job, None, Form()).program(tmp_path)
    TorchEngine(None).load(program)
    plan = program.plans["train"]
    uploads = tuple(replace(each, privacy="aggregate") if each.privacy == "sample" else each for each in plan.uploads)
    with pytest.raises(FedgeError, match="not those that this board makes"):
        TorchEngine(None).load(replace(program, plans=program.plans | {"train": replace(plan, uploads=uploads)}))


def test_the_seed_does_not_reach_dropout_under_sample_level_privacy(tmp_path):
    def draws(**task):
        work, drawn = Board(tmp_path, None).work(**task), []
        engine = SimpleNamespace(run=lambda _, __, noise: drawn.append(noise.random()) or {})
        for _ in range(2):
            Stages(engine, work, SimpleNamespace(layout={}), {}, RealStopwatch()).run(
                Plan((Stage("g"),), ()), None, None
            )
        return set(drawn)

    assert (len(draws()), len(draws(budget=Budget(1)))) == (1, 2)
