"""Devices that differ grossly from the fleet are named, and have no part in its normalization."""

import numpy as np
import onnx
import pytest

import toys
from fedge_coordinator.programs.preparation import prepare
from fedge_core.plan import unpack_program
from fedge_learning.front import MEAN, STD

JOB = {"training": {"rounds": 1}, "data": {"window": 32, "stride": 16}}


def write(folder, seed, scale=1.0, offset=0.0, pace=1.0, classes=toys.CLASSES, glitch=False):
    """A wave on a, and a temperature on b. The wave's height goes by class."""
    random, lines = np.random.default_rng(seed), ["a,b,label"]
    for name in classes:
        height = 12 ** toys.CLASSES.index(name) * random.uniform(0.8, 1.25)
        a = scale * height * (np.sin(np.arange(400) * 0.4 / pace) + random.normal(0, 0.01, 400))
        b = 20 + 3 * np.sin(np.arange(400) * 0.3 / pace) + random.uniform(-1, 1)
        a[100] = 65535e3 if glitch and name == "slow" else a[100]
        lines += [f"{x:.6g},{1.8 * y + offset if offset else y:.3f},{name}" for x, y in zip(a, b, strict=True)]
    folder.mkdir(parents=True)
    (folder / "waves.csv").write_text("\n".join(lines) + "\n")


def remarks(tmp_path, **odd):
    for seed, name in enumerate(["d0", "d1", "d2", "d3", "d4", "unseen"]):
        write(tmp_path / "data" / name, seed, **odd.get(name, {}))
    status = toys.run(tmp_path / "fleet", tmp_path / "data", toys.job(**JOB))
    assert status.state == "done"
    return {device.name: " ".join(device.notes) for device in status.devices if device.notes}


def test_other_units_are_named_and_left_out_of_normalization(tmp_path):
    found = remarks(tmp_path, d1={"scale": 1000}, d3={"offset": 32})
    assert found.keys() == {"d1", "d3"}
    assert found["d1"].startswith("a: about") and "times larger" in found["d1"]
    assert found["d3"].startswith("b: ") and "in °F where theirs is in °C" in found["d3"]

    def values(channel, devices):
        windows = (toys.samples(tmp_path / "data" / name, toys.job(**JOB), "train")[0] for name in devices)
        return np.concatenate([x[:, channel].astype(float) for x in windows])

    model = toys.model(tmp_path / "fleet")
    assert model[STD][0, 0] == pytest.approx(values(0, ["d0", "d2", "d3", "d4"]).std(), rel=1e-5)
    assert model[MEAN][1, 0] == pytest.approx(values(1, ["d0", "d1", "d2", "d4"]).mean(), rel=1e-5)


def test_a_held_out_device_and_another_sample_rate_are_named(tmp_path):
    found = remarks(tmp_path, unseen={"scale": 1 / 9.81}, d2={"pace": 4})
    assert found.keys() == {"unseen", "d2"}
    assert "times smaller" in found["unseen"]
    assert "sample rate is higher" in found["d2"]


def test_a_glitch_or_a_device_with_only_the_quiet_class_is_not_odd(tmp_path):
    assert remarks(tmp_path, d0={"classes": ["slow"]}, d1={"glitch": True}, unseen={"glitch": True}) == {}


def test_no_graph_has_a_float64_product_which_python_310s_onnx_runtime_cannot_always_run(tmp_path):
    program = unpack_program(prepare(toys.job(), None, tmp_path)[1]["program"])
    for name, packed in program.graphs.items():
        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(packed)).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        products = [types[node.output[0]] for node in graph.node if node.op_type in ("MatMul", "Gemm")]
        assert onnx.TensorProto.DOUBLE not in products, name
