"""Random draws as arithmetic on tensors of plain noise, which become the graph's inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fedge_export.rules import Unsupported


class Interceptor(TorchDispatchMode):
    """Sees every ATen operator that runs on this thread, below autograd."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes longer than a whole compile.
        return False


class Noise(Interceptor):
    """While active, torch's random operators read seeded noise. `drawn` holds it under the graph's input names."""

    def __init__(self, seed: int, on_draw: Callable[[str, Tensor], None] | None = None) -> None:
        super().__init__()
        self.drawn: dict[str, Tensor] = {}
        self._random = np.random.default_rng(seed)
        self._on_draw = on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        given = {argument.name: argument.default_value for argument in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if name == "native_dropout":
            x, p = given["input"], 0.0 if given["train"] is False else given["p"]
            kept = self._draw("uniform", x.shape) < 1 - p
            return x * kept * (1 / (1 - p) if p < 1 else 0), kept
        if name == "rrelu_with_noise":
            x, middle = given["self"], (given["lower"] + given["upper"]) / 2
            slope = self._sample("uniform", x.shape, {"from": given["lower"], "to": given["upper"]})
            return x * given["noise"].copy_(torch.where(x > 0, 1.0, slope if given["training"] else middle))
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        shape = given["size"] if "size" in given else torch.broadcast_tensors(*tensors)[0].shape if tensors else ()
        sample = self._sample(name.removesuffix("_").removesuffix("_like"), shape, given)
        if name.endswith("_"):
            return given["self"].copy_(sample)
        default = tensors[0].dtype if tensors else torch.int64 if name in ("randint", "randperm") else torch.float32
        return sample.to(kwargs.get("dtype") or default)

    def _sample(self, distribution: str, shape: Sequence[int], given: dict[str, Any]) -> Any:
        match distribution:
            case "rand":
                return self._draw("uniform", shape)
            case "randn":
                return self._draw("normal", shape)
            case "uniform":
                return self._draw("uniform", shape) * (given["to"] - given["from"]) + given["from"]
            case "normal":
                return self._draw("normal", shape) * given["std"] + given["mean"]
            case "bernoulli":
                return self._draw("uniform", shape) < given.get("p", given["self"])
            case "exponential":
                return -torch.log1p(-self._draw("uniform", shape)) / given["lambd"]
            case "randint":
                low = given.get("low", 0)
                return (self._draw("uniform", shape).double() * (given["high"] - low)).long() + low
            case "randperm":
                return self._draw("uniform", [given["n"]]).sort(stable=True).indices
        raise Unsupported(f"draws random numbers with {distribution}, which a graph cannot")

    def _draw(self, kind: str, shape: Sequence[int]) -> Tensor:
        if torch._C._current_autograd_node() is not None:
            # torch.utils.checkpoint rewinds torch's generator to repeat a draw, and that would not rewind this one.
            raise Unsupported("draws random numbers during the backward pass (as checkpointed dropout does)")
        draw = self._random.random if kind == "uniform" else self._random.standard_normal
        name = f"noise/{kind}/{len(self.drawn)}"
        self.drawn[name] = torch.from_numpy(np.asarray(draw(tuple(shape), np.float32)))
        if self._on_draw:
            self._on_draw(name, self.drawn[name])
        return self.drawn[name]
