"""The models whose training step is timed, each at a usual size and at a second one."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from fedge_learning.models.cnn import cnn1d, cnn2d
from fedge_learning.models.mlp import mlp

CLASSES = 10


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    batch: tuple[int, ...]


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)]


def resnet18() -> nn.Module:
    """He et al. (2016), as torchvision builds it."""
    layers, inputs = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        body = nn.Sequential(
            conv_norm(inputs, outputs, 3, stride), nn.ReLU(inplace=True), conv_norm(outputs, outputs, 3)
        )
        shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, stride)
        layers += [Residual(body, shortcut), nn.ReLU(inplace=True)]
        inputs = outputs
    return nn.Sequential(*layers, *head(inputs))


def mobilenet(width: float) -> nn.Module:
    """MobileNet v1 (Howard et al., 2017), with ReLU6."""
    inputs = int(32 * width)
    layers = [conv_norm(3, inputs, 3, 2), nn.ReLU6(inplace=True)]
    for channels, stride in [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ]:
        outputs = int(channels * width)
        layers += [conv_norm(inputs, inputs, 3, stride, groups=inputs), nn.ReLU6(inplace=True)]
        layers += [conv_norm(inputs, outputs, 1), nn.ReLU6(inplace=True)]
        inputs = outputs
    return nn.Sequential(*layers, *head(inputs))


class Recurrent(nn.Module):
    def __init__(self, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(channels, width, layers, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.transpose(1, 2))[0][:, -1])


class Transformer(nn.Module):
    """No dropout: torch's generator is slow, and its attention falls back to an unfused kernel with dropout on."""

    def __init__(self, channels: int, width: int, layers: int) -> None:
        super().__init__()
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.embed, self.head = nn.Linear(channels, width), nn.Linear(width, CLASSES)
        self.encoder = nn.TransformerEncoder(block, layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(x.transpose(1, 2))).mean(1))


# The compiler was tuned on the first set. The second shows whether that carries over.
SIZES = {
    "usual": {
        "mlp": Case(lambda: mlp([784], CLASSES), (32, 784)),
        "cnn1d": Case(lambda: cnn1d([6, 128], CLASSES), (32, 6, 128)),
        "cnn2d": Case(lambda: cnn2d([1, 28, 28], CLASSES), (32, 1, 28, 28)),
        "resnet18": Case(resnet18, (16, 3, 64, 64)),
        "depthwise": Case(lambda: mobilenet(0.25), (16, 3, 96, 96)),
        "gru": Case(lambda: Recurrent(6, 64, 1), (32, 6, 64)),
        "transformer": Case(lambda: Transformer(6, 64, 2), (32, 6, 32)),
    },
    "other": {
        "mlp": Case(lambda: mlp([561], CLASSES, (512, 256)), (64, 561)),
        "cnn1d": Case(lambda: cnn1d([2, 1024], CLASSES, (16, 32, 64)), (16, 2, 1024)),
        "cnn2d": Case(lambda: cnn2d([3, 48, 48], CLASSES, (32, 64, 128)), (16, 3, 48, 48)),
        "resnet18": Case(resnet18, (8, 3, 112, 112)),
        "depthwise": Case(lambda: mobilenet(0.5), (8, 3, 128, 128)),
        "gru": Case(lambda: Recurrent(9, 128, 2), (16, 9, 32)),
        "transformer": Case(lambda: Transformer(9, 128, 3), (16, 9, 64)),
    },
}


def build(size: str, name: str) -> nn.Module:
    return SIZES[size][name].build()
