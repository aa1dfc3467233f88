"""Channels that a device may lack."""

import wave

import numpy as np
import pytest
from msgspec import json
from numpy.testing import assert_array_equal

from fedge_agent.data.files import load, unlabelled
from fedge_agent.data.own import Reader
from fedge_agent.sensing.blocks import Block, Signal
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.recorded import Recorded
from fedge_agent.sensing.store import Store
from fedge_agent.serving.cutting import cutter_for
from fedge_core.errors import DataError
from fedge_core.job import Data

NAN = np.nan
WITHOUT_GYRO = [[[NAN, NAN], [1, 2]]]
SPEC = Data(channels=("gyro_x", "acc"), optional=("GYRO_X",), classes=("idle", "run"), window=2)


def values(samples):
    return samples.take(np.arange(len(samples)))[0]


def read_columns(path):
    yield {"acc": [1, 2]}, "idle"


@pytest.mark.parametrize("text", ["label,acc\nidle,1\nidle,2\n", "acc,gyro_x,gyro_y,label\n1,,5,idle\n2,NA,5,idle\n"])
def test_a_column_that_is_absent_or_empty_is_nan_in_training_and_in_predicting(write, text):
    data = load(path := write(text), SPEC, 0)
    assert_array_equal(values(data.all), WITHOUT_GYRO)
    assert data.notes == ("took 2 rows without gyro_x (first: pump.csv, line 2)",)
    assert_array_equal(values(next(unlabelled(path, SPEC))[1]), WITHOUT_GYRO)


def test_only_a_channel_that_is_needed_ends_a_run(write):
    data = load(write("gyro_x,acc,label\n5,1,run\n,2,run\n7,,run\n8,4,run\n"), SPEC, 0)
    assert_array_equal(values(data.all), [[[5, NAN], [1, 2]]])


@pytest.mark.parametrize(
    ("header", "words"),
    [("gyro_x,label", 'no column is named "acc"'), ("acc,gyr_x,label", 'one is named much like it, "gyr_x"')],
)
def test_any_other_missing_column_and_a_slip_are_errors(write, refusal, header, words):
    assert words in str(refusal(write(header + "\n"), SPEC))


def test_archives_readers_and_sound_may_lack_one(tmp_path):
    np.savez(tmp_path / "a.npz", acc=[1, 2], label="idle")
    assert_array_equal(values(load(tmp_path / "a.npz", SPEC, 0).all), WITHOUT_GYRO)
    assert_array_equal(values(load(tmp_path, SPEC, 0, reader=Reader(tmp_path, read_columns)).all), WITHOUT_GYRO)
    (tmp_path / "idle").mkdir()
    with wave.open(str(tmp_path / "idle/a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.int16([1, 2]).tobytes())
    sound = Data(channels=("a", "b"), optional=("a",), classes=("idle", "run"), window=2, rate=8000)
    assert_array_equal(values(load(tmp_path / "idle", sound, 0).all) * 2**15, WITHOUT_GYRO)


def test_a_table_may_lack_numbers_and_text(write):
    spec = Data(kind="table", channels=("a", "b"), categories={"c": ("x",)}, optional=("a", "c"), classes=(0, 1))
    assert_array_equal(values(load(write("b,label\n3,0\n"), spec, 0).all), [[NAN, 3, NAN]])


def test_a_sensor_may_lack_one_in_training_and_in_serving(tmp_path):
    def block(*names):
        return Block(json.encode(Signal(2, names)), np.float32([1, 9, 2, 9]).tobytes(), 2, 0, 0, True, "idle")

    with Store(tmp_path) as store:
        store.append([block("acc", "temperature")], 10**8, Clock.read())
    data, cutter = Recorded("serial://port", tmp_path).dataset(SPEC, 0), cutter_for("serial://port")
    assert_array_equal(values(data.all), WITHOUT_GYRO)
    assert data.notes == ("took the sensor's samples without gyro_x",)
    cutter.suit(SPEC)
    assert_array_equal(cutter.push(1, block("acc", "temperature"))[1], WITHOUT_GYRO)
    with pytest.raises(DataError, match='no channel "gyro_x"'):
        cutter.push(3, block("acc", "gyrox"))


def test_only_a_channel_can_be_optional():
    with pytest.raises(ValueError, match=r'"gyro" in data\.optional is not a channel; did you mean "gyro_x"'):
        Data(channels=("gyro_x", "acc"), optional=("gyro",), classes=(0, 1), window=2)
