"""Routines add up to one program, which has one graph for each name."""

import pytest

import toys
from fedge_coordinator.programs.drafts import Draft
from fedge_core.plan import Form
from fedge_learning import outline
from fedge_learning.choice import settled
from fedge_learning.network import Network
from fedge_learning.routine import Routine


def test_two_plans_cannot_have_different_functions_of_one_name(monkeypatch):
    job = settled(toys.job())
    network = Network(job, None)
    plans = Draft(network, job, None, Form()).outline.plans
    assert [plans[name].stages[0].graph for name in ("train", "test")] == ["score"] * 2
    monkeypatch.setattr(outline, "device", lambda *_: Routine({"step": dict}))
    with pytest.raises(ValueError, match='two functions are named "step"'):
        Draft(network, job, None, Form())
