from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.func import functional_call

from fedge_core.runtime import open_session
from fedge_export.compiler import compile_function


@pytest.fixture(autouse=True)
def seeded():
    """Also on one thread: these tensors are small, and waiting for a busy core would take most of the time."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run_graph():
    """Run a serialized graph on the tensors that it asks for."""

    def run(graph, tensors):
        session = open_session(graph)
        results = session.run(None, {item.name: np.asarray(tensors[item.name]) for item in session.get_inputs()})
        names = [item.name.removeprefix("next/") for item in session.get_outputs()]
        return {name: torch.from_numpy(result) for name, result in zip(names, results, strict=True)}

    return run


@pytest.fixture
def gradient_function():
    """A module as a pure function that gives its output, its gradients and its buffers, with examples for it."""

    def make(module, x):
        def function(tensors):
            leaves = {name: tensors[name].detach().requires_grad_() for name in differentiable}
            buffers = {name: tensors[name].clone() for name, _ in module.named_buffers()}
            state = {name: tensors[name] for name, _ in module.named_parameters()} | leaves | buffers
            y = functional_call(module, state, (state.pop("x", tensors["x"]).clone(),))
            gradients = torch.autograd.grad((y * tensors["dy"]).sum(), list(leaves.values()), materialize_grads=True)
            return {"y": y.detach()} | buffers | dict(zip(leaves, gradients, strict=True))

        differentiable = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        differentiable += ["x"] * x.is_floating_point()
        tensors = {name: value.detach() for name, value in (*module.named_parameters(), *module.named_buffers())}
        return function, tensors | {"x": x, "dy": torch.randn(deepcopy(module)(x.clone()).shape)}

    return make


def with_contiguous_gradient(layer, inputs, output):
    output.register_hook(torch.Tensor.contiguous)


@pytest.fixture
def assert_matches_torch(run_graph, gradient_function):
    """Compile a module's gradients and compare them with plain `backward()` in float64."""

    def check(module, x, tolerance=1e-4):
        function, tensors = gradient_function(module, x)
        actual = run_graph(compile_function(function, tensors), tensors)

        reference = deepcopy(module).double()
        for layer in reference.modules():
            # With one sample, torch's batch norm gives wrong gradients for tensors that have their channels last.
            if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.InstanceNorm2d):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
                layer.register_forward_hook(with_contiguous_gradient)
        x = x.double().requires_grad_() if x.is_floating_point() else x
        y = reference(x.clone())
        y.backward(tensors["dy"].double())
        leaves = {name: leaf for name, leaf in (*reference.named_parameters(), ("x", x)) if leaf.requires_grad}
        gradients = {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
        expected = {"y": y.detach()} | dict(reference.named_buffers()) | gradients
        assert actual.keys() == expected.keys()
        # A gradient that is zero in theory, such as that of a bias before a norm, is rounding of the others' size.
        floor = 0.1 * max(float(gradient.abs().max()) for gradient in gradients.values())
        for name, value in expected.items():
            scale = max(float(value.double().abs().max()), floor if name in gradients else 0.01)
            torch.testing.assert_close(
                actual[name].double(), value.double(), rtol=0, atol=tolerance * scale, msg=lambda m, n=name: f"{n}: {m}"
            )

    return check
