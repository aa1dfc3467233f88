import numpy as np
import pytest

from fedge_agent.data.files import load
from fedge_core.errors import DataError
from fedge_core.job import Data


@pytest.fixture
def series():
    """Makes the settings of a small time series, with any of them changed."""
    return lambda **changes: Data(**{"channels": ("a", "b"), "classes": ("idle", "run"), "window": 2, **changes})


@pytest.fixture
def write(tmp_path):
    def write(text, name="pump.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def listed():
    """Gives the values and the classes of samples as lists."""
    return lambda samples: tuple(array.tolist() for array in samples.take(np.arange(len(samples))))


@pytest.fixture
def refusal():
    """Gives the error with which loading stops."""

    def refusal(path, spec):
        with pytest.raises(DataError) as caught:
            load(path, spec, 0)
        return caught.value

    return refusal
