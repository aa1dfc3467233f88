import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import arm
from fedge_agent.onnx_engine import Graph
from fedge_core.errors import CompileError
from fedge_export import int8, probes, ranges
from fedge_export.anatomy import Anatomy
from fedge_export.compiler import compile_function
from fedge_export.half import in_float16
from fedge_export.inference import HALF_TOLERANCE, Reference, finished, for_one_batch, runner
from fedge_export.sketch import folded
from fedge_export.template import template_of


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU6(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, x):
        x = self.stem(4 * x)
        return self.head((x + self.body(x)).relu())


class Sequential(nn.Module):
    """Attention, recurrence, a tied weight, and code that fixes the batch size."""

    def __init__(self):
        super().__init__()
        self.block, self.gru = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.gru(self.block(self.first(x.reshape(len(x), -1, 8))))[0][:, -1])


class Calibrated:
    """As a run would do it, on the examples."""

    def __init__(self, module, examples):
        for name, value in module.state_dict().items():
            if name.endswith(("running_mean", "running_var")):
                value.uniform_(0.5, 1.5)
        names = {name: f"model/{name}" for name in module.state_dict()}
        self.anatomy = Anatomy(template_of(module, examples, ["y"], names))
        self.reference, self.x = Reference(module, examples), examples.numpy()
        self.values = {names[name]: value.numpy() for name, value in module.state_dict().items()}
        state = self.on_a_device(probes.counting(self.anatomy, 1))
        bounds = [self.anatomy.bounds.get(name, (-np.inf, np.inf)) for name in self.anatomy.points]
        steps, zeros = zip(*map(ranges.grid, state[probes.COUNTS], bounds), strict=True)
        self.values |= {int8.STEPS: np.array(steps, np.float32), int8.ZEROS: np.array(zeros, np.uint8)}

    def on_a_device(self, graph, **given):
        graph, state = Graph(graph, 1), self.values | probes.tensors(self.anatomy) | given
        for x in self.x:
            batch = {"batch/x": x[None], "batch/y": np.zeros(1, np.int64), "batch/mask": np.ones(1, np.float32)}
            state |= graph.run(state | batch, None)
        return state

    def int8(self, *in_float):
        chosen = [layer.name not in in_float for layer in self.anatomy.layers.values()]
        played = int8.in_int8(self.anatomy, self.values, chosen, real=False)
        allowances = self.reference.allowances(like=played, chosen=np.array(chosen))
        return finished(int8.in_int8(self.anatomy, self.values, chosen), {}), allowances


@pytest.fixture(scope="module")
def residual():
    torch.manual_seed(0)
    return Calibrated(Residual(), torch.randn(17, 3, 8, 8))


@pytest.fixture(scope="module")
def sequential():
    torch.manual_seed(0)
    return Calibrated(Sequential(), torch.randn(17, 32))


def kernels(content, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(content, options)
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


@pytest.mark.parametrize("name", ["residual", "sequential"])
def test_each_precision_is_near_torch_at_any_batch_size_and_at_a_fixed_one(request, name):
    made = request.getfixturevalue(name)
    [expected] = made.reference.outputs(17)
    models = {
        1e-5: finished(folded(made.anatomy.template, made.values), {}),
        2e-3: finished(in_float16(made.anatomy, made.values, arithmetic=False), {}),
        5e-3: finished(in_float16(made.anatomy, made.values, arithmetic=True), {}),
        0.1: made.int8()[0],
    }
    for share, content in models.items():
        allowances = [share * np.abs(expected).max()]
        made.reference.check(content, allowances)
        fixed = onnx.load_from_string(for_one_batch(content, made.x[:3], allowances)).graph
        assert [end.type.tensor_type.shape.dim[0].dim_value for end in (*fixed.input, *fixed.output)] == [3, 3]
        assert "Shape" not in {node.op_type for node in fixed.node}


def test_devices_play_out_the_roundings_of_the_file(residual):
    layers = [layer.name for layer in residual.anatomy.layers.values()]
    assert layers == ["stem.0", "body.0", "body.2", "head.1", "head.4"]
    [exact], ends = residual.reference.outputs(17), (probes.EXACT + "0", probes.ROUNDED + "0")

    def judge(tensors):
        gap = (tensors[ends[0]] - tensors[ends[1]]).square().sum(1).double()
        return {probes.ERRORS: gap + 1, probes.GAP: gap}

    judging = compile_function(judge, dict(zip(ends, torch.tensor(exact[:2, None]), strict=True)))
    graph = probes.comparing(residual.anatomy, 1, judging)
    for number, name in enumerate(layers):
        [found] = runner(residual.int8(*set(layers) - {name})[0])(residual.x)
        given = {probes.TURN: np.array(number + 1), probes.CHOSEN: np.ones(5, bool)}
        gaps = residual.on_a_device(graph, **given)[probes.GAPS]
        assert gaps[number] == gaps.sum() == pytest.approx(np.square(found - exact).sum(), rel=0.05)


def test_layers_run_on_integer_kernels_but_for_those_left_in_float(residual, tmp_path):
    whole, mixed = kernels(residual.int8()[0], tmp_path), kernels(residual.int8("body.0")[0], tmp_path)
    assert (whole["QLinearConv"], whole["QLinearAdd"], whole["QGemm"], whole["DequantizeLinear"]) == (3, 1, 2, 0)
    assert mixed["QLinearConv"] == 2


def test_an_int8_file_with_wrong_scales_is_refused(residual):
    content, allowances = residual.int8()
    residual.reference.check(content, allowances)
    wrong = residual.values | {int8.STEPS: residual.values[int8.STEPS] / 8}
    with pytest.raises(CompileError, match="differs from torch"):
        residual.reference.check(finished(int8.in_int8(residual.anatomy, wrong, [True] * 5), {}), allowances)


def test_float16_halves_the_weights_and_can_keep_large_values_out_of_its_arithmetic(residual):
    for arithmetic in True, False:
        model = in_float16(residual.anatomy, residual.values, arithmetic=arithmetic)
        assert {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1} == {10}
    large = Reference(residual.reference.module, 1e6 * residual.reference.examples)
    large.check(finished(model, {}), large.allowances(HALF_TOLERANCE))


def test_a_grid_covers_the_values_unless_clipping_a_few_costs_less():
    counts = np.zeros((2, ranges.BINS))
    up_to = {edge: list(ranges.EDGES).index(edge) for edge in (1, 2, 4)}
    counts[0, up_to[2]] = counts[1, up_to[1]] = 1000
    step, zero = ranges.grid(counts)
    assert (step, zero) == (pytest.approx(3 / 255), 85)
    counts[0, up_to[4]] = 1
    assert (ranges.grid(counts)[0], ranges.peak(counts)) == (pytest.approx(5 / 255), 4)
    counts[:, : up_to[4]] *= 1e6
    assert ranges.grid(counts)[0] == pytest.approx(3 / 255)


RUN = """
import sys, numpy, onnxruntime
x = numpy.load("x.npz")
run = lambda name: onnxruntime.InferenceSession(name + ".onnx").run(None, {"x": x[name]})[0]
numpy.savez("y.npz", **{name: run(name) for name in x})
"""


@pytest.fixture(scope="module")
def strained():
    """Every weight and every activation is near its largest."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 16))
    for value in module.parameters():
        nn.init.uniform_(value, 0.009, 0.01)
    return Calibrated(module, torch.empty(17, 32, 4).uniform_(0.9, 1))


@pytest.mark.parametrize("cpu", ["cortex-a53", "Haswell"])
def test_int8_is_right_on_arm_and_on_x86_without_vnni(cpu, residual, strained, tmp_path, monkeypatch):
    qemu = shutil.which("qemu-aarch64-static" if cpu == "cortex-a53" else "qemu-x86_64-static")
    if not qemu or not shutil.which("apt-get"):
        pytest.skip("needs Debian's qemu-user-static")
    cases = {"residual": (residual, residual.int8()), "strained": (strained, strained.int8())}
    monkeypatch.setattr(int8, "MOST_WEIGHT", 127.0)
    cases["eight bits"] = strained, strained.int8()
    for name, (_, (content, _)) in cases.items():
        (tmp_path / f"{name}.onnx").write_bytes(content)
    np.savez(tmp_path / "x.npz", **{name: made.x for name, (made, _) in cases.items()})
    python = [arm.python(qemu, tmp_path)] if cpu == "cortex-a53" else [qemu, "-cpu", cpu, sys.executable]
    subprocess.run([*python, "-c", RUN], cwd=tmp_path, check=True)

    found, right = np.load(tmp_path / "y.npz"), {}
    for name, (made, (_, [allowance])) in cases.items():
        right[name] = bool(np.abs(found[name] - made.reference.outputs(17)[0]).max() <= allowance)
    # That weights of eight bits do saturate shows that the emulated processor has no VNNI.
    assert right == {"residual": True, "strained": True, "eight bits": cpu != "Haswell"}
