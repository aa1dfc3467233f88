"""Random draws become inputs of plain noise, and keep their distributions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedge_core.runtime import open_session
from fedge_export.compiler import compile_function

SHAPE = (200, 100, 2)


def noise_for(graph, seed=0):
    random = np.random.default_rng(seed)
    draw = {"uniform": random.random, "normal": random.standard_normal}
    wanted = [item for item in open_session(graph).get_inputs() if item.name.startswith("noise/")]
    return {item.name: draw[item.name.split("/")[1]](item.shape, np.float32) for item in wanted}


DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(3, 0.5),
    "normal_around": lambda x: torch.normal(x, 2.0),
    "normal_sized": lambda x: torch.normal(1.0, 2.0, x.shape),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.8),
    "bernoulli_tensor": lambda x: torch.empty_like(x).bernoulli_(x),
    "randint": lambda x: torch.randint(4, x.shape),
    "randint_low": lambda x: torch.randint(-3, 2, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "randperm": lambda x: torch.randperm(40_000)[1:] - torch.arange(39_999),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "dropout": lambda x: F.dropout(x, 0.2),
    "dropout_in_place": lambda x: F.dropout(x.clone(), 0.6, inplace=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.2, True)[0],
    "channel_dropout": lambda x: F.dropout1d(x, 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel": lambda x: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS.keys())
def test_a_draw_has_the_distribution_of_torchs_own(draw, run_graph):
    tensors = {"x": torch.full(SHAPE, 0.3)}
    graph = compile_function(lambda t: {"y": draw(t["x"])}, tensors)
    actual, expected = run_graph(graph, tensors | noise_for(graph))["y"], draw(tensors["x"])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # The Wasserstein distance between the two samples.
    distance = (actual.double().flatten().sort().values - expected.double().flatten().sort().values).abs().mean()
    assert distance < 0.04 * expected.double().std()


def test_each_draw_is_an_input_of_its_own(run_graph):
    graph = compile_function(lambda t: {"y": torch.rand(2) - torch.rand(2) + torch.randn(())}, {})
    noise = {"noise/uniform/0": [0.5, 0.75], "noise/uniform/1": [0.25, 0.0], "noise/normal/2": 10.0}
    assert run_graph(graph, {name: np.float32(value) for name, value in noise.items()})["y"].tolist() == [10.25, 10.75]


def test_dropouts_gradient_uses_the_mask_of_the_forward_pass(run_graph, gradient_function):
    function, tensors = gradient_function(nn.Dropout(0.5), torch.ones(4))
    noise = {"noise/uniform/0": np.float32([0.1, 0.9, 0.4, 0.6]), "dy": np.float32([1, 2, 3, 4])}
    result = run_graph(compile_function(function, tensors), tensors | noise)
    assert (result["y"].tolist(), result["x"].tolist()) == ([2, 0, 2, 0], [2, 0, 6, 0])


class Sequence(nn.Sequential):
    def forward(self, x):
        return self[0](x)[0]


@pytest.mark.parametrize(
    ("layer", "draws"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0.3), 4),
        (lambda: nn.LSTM(8, 4, 3, dropout=0.3), 2),
        (lambda: nn.GRU(8, 4, 2, dropout=0.3), 1),
    ],
)
def test_dropout_inside_a_layer_is_an_input_in_training_only(layer, draws, run_graph, gradient_function):
    function, tensors = gradient_function(Sequence(layer()), torch.randn(5, 3, 8))
    graph = compile_function(function, tensors)
    first, again, other = (run_graph(graph, tensors | noise_for(graph, seed))["y"] for seed in (0, 0, 1))
    assert len(noise_for(graph)) == draws
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
    assert not noise_for(compile_function(*gradient_function(Sequence(layer()).eval(), torch.randn(5, 3, 8))))
