"""Runs an exported file with ONNX Runtime alone, whatever its batch size.

The model's process loads little else, so this module imports the job's types only when they are asked for.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedge_core.errors import FedgeError
from fedge_core.runtime import open_session

if TYPE_CHECKING:
    from fedge_core.job import Data


class Model:
    """Errors call the file `name`, or else by its path."""

    def __init__(self, path: Path, name: str = "", device: str = "cpu") -> None:
        content, self._name = path.read_bytes(), name or str(path)
        try:
            self._session = open_session(content, device=device)
        except FedgeError:
            raise
        except Exception:  # ONNX Runtime's errors have no closer base class
            raise FedgeError(f"{self._name} is not an ONNX model that this version of ONNX Runtime can load") from None
        self._session._model_bytes = None  # a copy of the file, kept only to open it again on another provider
        self.description: str = self._session.get_modelmeta().custom_metadata_map.get("fedge.data", "")
        if not self.description or len(self._session.get_inputs()) != 1:
            raise FedgeError(f"{self._name} does not describe its input, so it did not come from `fedge export`")
        [given] = self._session.get_inputs()
        self._input = given.name
        self.batch = given.shape[0] if isinstance(given.shape[0], int) else None
        self._outputs = [output.name for output in self._session.get_outputs()]

    @cached_property
    def spec(self) -> "Data":
        from fedge_agent.serving.answers import spec_of

        return spec_of(self.description, self._name)

    def run(self, x: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        """Its outputs for any number of samples."""
        size, found = self.batch or len(x), []
        for start in range(0, len(x), size):
            part = x[start : start + size]
            full = part if len(part) == size else np.resize(part, (size, *x.shape[1:]))
            try:
                outputs = self._session.run(self._outputs, {self._input: full})
            except Exception:
                raise FedgeError(f"{self._name} fails on input of shape {list(full.shape)}") from None
            found.append([output[: len(part)] for output in outputs])
        whole = (np.concatenate(parts, dtype=np.float32) for parts in zip(*found, strict=True))
        return dict(zip(self._outputs, whole, strict=True))
