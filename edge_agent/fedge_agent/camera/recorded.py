"""What a camera has recorded, as a device's source of samples. Training decodes JPEGs, and needs no PyAV."""

from collections import Counter
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from math import prod

import numpy as np
from msgspec import DecodeError, json
from numpy.typing import NDArray

from fedge_agent.data.dividing import divided
from fedge_agent.data.images import fitted, is_whole
from fedge_agent.data.labels import Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import Dataset, Integers, Samples
from fedge_agent.sensing.blocks import Pictures
from fedge_agent.sensing.store import Store
from fedge_agent.sensing.stored import MOST_SPANS, Span, StoredSamples, StoreSource
from fedge_core.description import Description
from fedge_core.errors import DataError
from fedge_core.job import Data

CACHE_BYTES = 16 << 20
MOST_FRAMES = 1_000_000  # which bounds the worker's memory


def check_kind(spec: Data) -> None:
    if spec.kind != "images":
        raise DataError(f'a camera gives images, but data.kind is "{spec.kind}"')


def pixels(jpeg: bytes, shape: tuple[int, ...], whole: bool = False) -> NDArray[np.uint8]:
    """As from the same JPEG in a file."""
    from PIL import Image

    image = Image.open(BytesIO(jpeg), formats=["JPEG"])
    image.draft(None, (shape[2], shape[1]))
    return fitted(image, shape[0], shape[1], shape[2], whole)


class Frames:
    """Indexed by positions in the store."""

    def __init__(self, store: Store, shape: tuple[int, ...]) -> None:
        self.shape = (store.end, *shape)
        self._frame = lru_cache(CACHE_BYTES // (prod(shape) + 500))(lambda at: pixels(store.read(at, at + 1), shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Integers) -> NDArray[np.uint8]:
        return np.array([self._frame(at) for at in positions.tolist()], np.uint8).reshape(-1, *self.shape[1:])

    def placed(self, positions: Integers) -> tuple[Integers, int]:
        return positions, 0


class RecordedFrames(StoreSource):
    def dataset(self, spec: Data, validation: float) -> Dataset:
        check_kind(spec)
        if is_whole(spec):
            raise DataError(f"a camera's frames have one label each, and {spec.task} needs a label file for each image")
        return super().dataset(spec, validation)

    def describe(self) -> Description:
        """Of the labelled frames, as if each label were a folder of images."""
        spans, streams = self._of_cameras(*self._to_describe())
        labels, shapes = Counter[str](), Counter[str]()
        for first, stop, stream, label in spans:
            labels[label] += stop - first
            shapes[f"3x{streams[stream].height}x{streams[stream].width}"] += stop - first
        rows, folders, sizes = labels.total(), dict(labels.most_common(1001)), dict(shapes.most_common())
        folders.pop("", None)
        return Description(
            format="images", files=rows, rows=rows, folders=folders, shapes=sizes, file_rows=1, short_rows=1
        )

    def _load(self, store: Store, spans: list[Span], spec: Data, validation: float) -> Dataset:
        capped = sum(bool(span[3]) for span in spans) == MOST_SPANS
        remarks = [f"only the latest {MOST_SPANS:,} runs of one label are used"] * capped
        spans, streams = self._of_cameras(store, spans)
        notes, (_, height, width) = Notes(), spec.shape
        labels, runs, targets = Labels(spec, notes, "frame"), list[Integers](), list[float]()
        step = -(-sum(stop - first for first, stop, _, _ in spans) // MOST_FRAMES)
        for first, stop, stream, label in spans:
            if (target := labels.one(label, stop - first, self._source)) is not None:
                runs.append(np.arange(first, stop, step))
                targets.append(target)
                if streams[stream].height < height or streams[stream].width < width:
                    reason = "stored smaller than data.shape; see size= in the camera's URL"
                    notes.add(stop - first, "frame", reason, self._source, verb="enlarged")
        labels.check(self._source)
        if not runs:
            raise self._source.error(notes.explain("no frame has a target"))
        each = np.repeat(np.array(targets, labels.type), [len(run) for run in runs])
        every = Samples([Frames(store, spec.shape)], np.concatenate(runs), each)
        parts = divided(every, spec, validation)
        train, held, every = (StoredSamples(part, store, lambda at: (at, at + 1)) for part in parts)
        remarks += [f"the store is so large that one frame in {step} is used"] * (step > 1)
        return Dataset(train, held, every, (*remarks, *notes.sentences()), self._folder / "cache")

    def _of_cameras(self, store: Store, spans: list[Span]) -> tuple[list[Span], dict[int, Pictures]]:
        streams = {}
        for number, (about, _, _) in store.streams().items():
            with suppress(DecodeError):  # a serial sensor's
                streams[number] = json.decode(about, type=Pictures)
        if not (spans := [span for span in spans if span[2] in streams]):
            raise DataError("the store holds no labelled frames of a camera")
        return spans, streams
