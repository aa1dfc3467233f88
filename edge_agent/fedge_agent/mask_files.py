"""The masks that `predict` writes: a PNG for each image, at that image's own size."""

from pathlib import Path

from fedge_agent.data.images import SUFFIXES
from fedge_agent.data.samples import Floats
from fedge_agent.mask_images import as_png, enlarged
from fedge_agent.prediction import Prediction
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError
from fedge_core.job import Data


class MaskFiles:
    """`folder` mirrors `data`, the input, which is None for a camera."""

    def __init__(self, folder: Path, data: Path | None, spec: Data) -> None:
        if spec.task != "segmentation":
            raise FedgeError(f"--masks is for segmentation, and this model's task is {spec.task}")
        # Files there would pass for labels, or replace them.
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FedgeError(f"--masks: {folder} is not an empty folder; name a new one")
        self._folder, self._data, self._spec = folder, data, spec

    def write(self, prediction: Prediction, probabilities: Floats) -> None:
        _, height, width = self._spec.shape
        mask = enlarged(probabilities, prediction.width or width, prediction.height or height)
        prediction.mask_file = path = self._path(prediction)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, as_png(mask, self._spec), private=False, durable=False)

    def _path(self, prediction: Prediction) -> Path:
        frame, file = f"{prediction.row:06}.png", Path(prediction.file)
        if not self._data:
            return self._folder / frame
        path = self._folder / (file.name if file == self._data else file.relative_to(self._data))
        if not file.name.lower().endswith(SUFFIXES):
            return path / frame
        # Of a.jpg and a.bmp, the second keeps its suffix.
        plain = path.with_suffix(".png")
        return path.with_name(f"{path.name}.png") if plain.exists() else plain
