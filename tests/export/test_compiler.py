"""The compiler's interface: names, refusals, the self-check and the cache."""

import subprocess
import sys
import threading

import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedge_core.errors import CompileError
from fedge_export import compiler, rules
from fedge_export.compiler import compile_function


def descend(tensors):
    weight = tensors["model/w"].detach().requires_grad_()
    [gradient] = torch.autograd.grad((tensors["batch/x"] @ weight).tanh().sum(), weight)
    return {"model/w": tensors["model/w"] - tensors["hyper/lr"] * gradient}


@pytest.fixture
def examples():
    return {"model/w": torch.randn(3, 2), "batch/x": torch.randn(4, 3), "hyper/lr": torch.tensor(1e-3)}


def test_unused_inputs_are_left_out_and_every_result_is_an_output(run_graph):
    def function(t):
        doubled = t["a"] * 2
        return {"a": t["a"], "one": doubled, "two": doubled, "again": t["a"] * 2, "ones": torch.ones_like(t["shape"])}

    tensors = {"a": torch.tensor([1.0, 2.0]), "shape": torch.zeros(2, 3), "unused": torch.zeros(1)}
    graph = compile_function(function, tensors)
    model = onnx.load_from_string(graph)
    assert [item.name for item in model.graph.input] == ["a"]
    assert [item.name for item in model.graph.output] == ["next/a", "next/one", "next/two", "next/again", "next/ones"]
    torch.testing.assert_close(run_graph(graph, tensors), function(tensors))


def test_float64_sums_and_int64_counters_keep_their_precision(run_graph):
    def function(t):
        x = t["x"].double()
        return {"gram": t["gram"] + x.T @ x, "sum": x.sum(0), "count": t["count"] + (t["x"] > 0).sum()}

    tensors = {"x": torch.randn(50, 3) + 1e4, "gram": torch.ones(3, 3).double(), "count": torch.tensor(2**60 + 1)}
    actual = run_graph(compile_function(function, tensors), tensors)
    torch.testing.assert_close(actual, function(tensors), rtol=1e-14, atol=0)
    assert actual["count"].item() == 2**60 + 151


def test_compiling_changes_neither_the_examples_nor_torchs_state():
    def function(t):
        return {"x": t["x"].add_(torch.rand(3))}

    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.backends.mha.get_fastpath_enabled()

    torch.set_num_threads(2)
    tensors, before = {"x": torch.ones(3)}, state()
    compile_function(function, tensors)
    assert tensors["x"].tolist() == [1, 1, 1]
    assert state() == before


def network():
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


def test_a_graph_is_valid_onnx_of_a_fixed_version_with_no_metadata(gradient_function):
    model = onnx.load_from_string(compile_function(*gradient_function(network(), torch.randn(5, 2, 10))))
    onnx.checker.check_model(model, full_check=True)
    assert [field.name for field, _ in model.ListFields()] == ["ir_version", "graph", "opset_import"]
    assert (model.ir_version, [(item.domain, item.version) for item in model.opset_import]) == (8, [("", 17)])


def test_the_bytes_do_not_depend_on_the_examples_values_or_the_thread(gradient_function):
    graphs = []

    def compile_afresh():
        graphs.append(compile_function(*gradient_function(network(), torch.randn(5, 2, 10))))

    compile_afresh()
    thread = threading.Thread(target=compile_afresh)
    thread.start()
    thread.join()
    assert graphs[0] == graphs[1]


def test_zeros_and_index_tables_are_not_written_out(gradient_function):
    model = nn.Sequential(nn.ZeroPad2d(40), nn.Conv2d(1, 2, 3, 2), nn.MaxPool2d(3, 2), nn.Upsample(scale_factor=2))
    assert len(compile_function(*gradient_function(model, torch.randn(4, 1, 128, 128)))) < 30_000


def test_a_long_kernel_over_a_long_signal_stays_smaller_than_its_table_of_windows(gradient_function):
    graph = compile_function(*gradient_function(nn.Conv1d(1, 2, 80, 4, 38), torch.randn(2, 1, 16000)))
    assert len(graph) < 80 * 4000 * 8 / 4


def test_compiling_does_not_import_torchs_own_compiler():
    script = """
import sys, torch
from fedge_export.compiler import compile_function
compile_function(lambda t: {"y": torch.dropout(t["x"], 0.5, True).softmax(0)}, {"x": torch.ones(3)})
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x: x / x.max().item(), "reads a tensor's values"),
        (lambda x: x + x.new_tensor(x.detach().numpy().mean()), "reads a tensor's values"),
        (lambda x: x * x.tolist()[0][0], "reads a tensor's values"),
        (lambda x: x + x[x > 0].sum(), "a shape depends on the data"),
        (lambda x: x * len(x.nonzero()), "a shape depends on the data"),
        (lambda x: torch.fft.rfft(x).abs(), "aten._fft_r2c"),
        (lambda x: x.half().float(), "torch.float16"),
        (lambda x: x + torch.poisson(x.detach().abs()), "draws random numbers with poisson"),
    ],
)
def test_a_refusal_names_the_layer_the_reason_and_the_way_out(function, reason, gradient_function):
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), Custom(function)), nn.Tanh())
    with pytest.raises(CompileError) as refusal:
        compile_function(*gradient_function(model, torch.randn(4, 3)))
    for part in ('layer "1.1" (Custom)', reason, 'model.engine = "torch"', "--engine torch"):
        assert part in str(refusal.value)


def test_a_gradient_that_cannot_be_compiled_is_traced_to_its_layer(gradient_function):
    model = nn.Sequential(nn.Tanh(), Custom(lambda x: x.take(torch.tensor([1, 2]))), nn.Tanh())
    with pytest.raises(CompileError, match=r'the gradient of layer "1" \(Custom\)'):
        compile_function(*gradient_function(model, torch.randn(4, 3)))


def test_dropout_under_checkpointing_is_refused_because_its_mask_would_not_repeat(gradient_function):
    model = Custom(lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False))
    with pytest.raises(CompileError, match="during the backward pass"):
        compile_function(*gradient_function(model, torch.randn(4, 3)))


def test_a_gradient_one_percent_off_is_caught_under_a_small_learning_rate(examples, monkeypatch):
    compile_function(descend, examples)
    correct = rules.RULES["tanh_backward"]
    monkeypatch.setitem(rules.RULES, "tanh_backward", lambda *args: correct(*args) * 1.01)
    with pytest.raises(CompileError, match='disagree about "model/w"'):
        compile_function(descend, examples)


def test_examples_of_zeros_do_not_hide_a_wrong_graph(examples, monkeypatch):
    monkeypatch.setitem(rules.RULES, "sub", rules.RULES["add"])
    with pytest.raises(CompileError, match="disagree"):
        compile_function(descend, {name: torch.zeros_like(tensor) for name, tensor in examples.items()})


def test_a_function_with_hidden_state_is_refused():
    calls = []

    def function(t):
        calls.append(None)
        return {"y": t["x"] * len(calls)}

    with pytest.raises(CompileError, match="different results for the same inputs"):
        compile_function(function, {"x": torch.randn(3)})


def test_a_deep_network_is_not_refused_for_its_near_ties(gradient_function):
    blocks = [(nn.Conv1d(32, 32, 5, padding=2), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(3, 1, 1)) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    assert compile_function(*gradient_function(model, torch.randn(16, 32, 128)))


@pytest.mark.usefixtures("own_graphs")
def test_a_cached_graph_is_not_traced_again(examples, tmp_path, monkeypatch):
    graph = compile_function(descend, examples, cache=tmp_path / "graphs", key="step")
    monkeypatch.setattr(compiler, "trace", None)
    assert compile_function(descend, examples, cache=tmp_path / "graphs", key="step") == graph


@pytest.mark.usefixtures("own_graphs")
def test_keys_and_shapes_have_separate_entries_and_no_key_means_none(examples, tmp_path):
    compile_function(descend, examples, cache=tmp_path)
    compile_function(descend, examples, cache=tmp_path, key="a")
    compile_function(descend, examples, cache=tmp_path, key="b")
    compile_function(descend, examples | {"batch/x": torch.randn(5, 3)}, cache=tmp_path, key="b")
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("stale", [lambda t: {"model/w": t["model/w"] * 2}, lambda t: {"other": t["batch/x"]}, None])
@pytest.mark.usefixtures("own_graphs")
def test_a_stale_or_damaged_entry_is_replaced(stale, examples, tmp_path):
    graph = compile_function(descend, examples, cache=tmp_path, key="step")
    [entry] = tmp_path.iterdir()
    entry.write_bytes(compile_function(stale, examples) if stale else graph[:-9])
    assert compile_function(descend, examples, cache=tmp_path, key="step") == graph == entry.read_bytes()


@pytest.mark.usefixtures("own_graphs")
def test_a_cache_that_cannot_be_written_does_not_stop_a_compile(examples, tmp_path):
    (tmp_path / "file").touch()
    assert compile_function(descend, examples, cache=tmp_path / "file", key="a") == compile_function(descend, examples)


def test_a_norms_gradient_is_right_when_one_sample_goes_on_with_its_channels_last(run_graph, gradient_function):
    model = nn.Sequential(nn.BatchNorm2d(3), Custom(lambda x: x.flatten(2).transpose(1, 2)))
    function, tensors = gradient_function(model, torch.randn(1, 3, 4, 5))
    gradients = run_graph(compile_function(function, tensors), tensors)
    torch.testing.assert_close(gradients["0.bias"], tensors["dy"].sum((0, 1)))
