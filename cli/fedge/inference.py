"""The Python API for exported models."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from fedge_agent.data.own import Reader
    from fedge_agent.prediction import Prediction


def predict(
    model: Path | str,
    input: "Path | str | Reader",
    *,
    unknown: Literal["mark", "answer"] = "mark",
    device: str = "cpu",
    masks: Path | str | None = None,
) -> "Iterator[Prediction]":
    """An exported model's answer for each window or sample in a file or folder, or from a sensor. Needs no torch.

    Input unlike the training data is marked. With `unknown="answer"` its label is "unknown" too, or it has no value.
    A segmenter's masks are written to the new folder `masks`, each at its image's own size.
    """
    from fedge_agent.predict import predict

    return predict(Path(model), input, unknown, device, Path(masks) if masks else None)
