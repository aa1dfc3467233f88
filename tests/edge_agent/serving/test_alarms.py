"""From a detector's answers to alarms, and what the fleet hears of them."""

import numpy as np
import pytest

from fedge_agent.prediction import Prediction
from fedge_agent.serving.alarms import Debouncer
from fedge_agent.serving.answers import given_out, predictions
from fedge_agent.serving.drift import Spells
from fedge_core.job import Data
from fedge_core.job.alarms import Alarms
from fedge_core.serving import Drift

SIGNS = {None: ".", "start": "[", "on": "=", "end": "]"}


def marked(flags, **settings):
    """One at a time, as from a sensor."""
    found, debouncer = [Prediction("", 0, score=2.0, anomalous=flag == "x") for flag in flags], Debouncer()
    for prediction in found:
        debouncer.mark([prediction], Alarms(**settings))
    return found


@pytest.mark.parametrize(
    ("flags", "alarms"),
    [
        ("x..x..x..x", ".........."),
        ("xx...xx...", ".........."),
        ("x.xx......", "...[=]...."),
        ("xxx.x.x..x", "..[=====]."),
        ("xxx..xxx..", "..[=]..[=]"),
    ],
)
def test_three_of_four_start_an_alarm_and_two_in_a_row_end_it(flags, alarms):
    assert "".join(SIGNS[each.alarm] for each in marked(flags, start=3, within=4, end=2)) == alarms


def test_an_alarm_that_has_ended_needs_its_evidence_afresh():
    assert "".join(SIGNS[each.alarm] for each in marked("xx.x.x", start=2, within=9, end=1)) == ".[]..["


def test_a_job_can_ask_for_starts_and_ends_alone():
    spec = Data(kind="arrays", task="anomaly", shape=(1,), alarms=Alarms(only=True))
    assert [each.alarm for each in given_out(spec, marked(".." + "x" * 9 + "." * 12), "mark")] == ["start", "end"]


def test_an_input_that_gives_no_number_is_anomalous():
    outputs = {"score": np.float32([[0.5], [np.nan]]), "anomalous": np.float32([[0], [0]])}
    found = predictions(Data(kind="arrays", task="anomaly", shape=(1,)), "", np.arange(2), outputs)
    assert [(each.score, each.anomalous) for each in found] == [(0.5, False), (None, True)]


@pytest.mark.parametrize(("anomalous", "alarms"), [(13, 0), (14, 1)])
def test_the_fleet_hears_of_an_alarm_only_once_it_covers_ten_inputs_of_a_spell(anomalous, alarms):
    spells = Spells()
    spells.add(marked("." * (100 - anomalous) + "x" * anomalous), 30)
    assert spells.drift == Drift(100, anomalous, 2.0, alarms)
