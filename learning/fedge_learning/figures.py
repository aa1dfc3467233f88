"""What a survey and an outline upload. This needs no torch, so that a gateway can read them too."""

from fedge_core.job import Data
from fedge_core.learner import OUTLINE

SURVEY = "local/survey/"
MOMENTS = SURVEY + "moments"  # [3, channels]: the count, sum and sum of squares of the values that are kept
PRESENT = SURVEY + "present"  # [channels]: values that are not missing
SAMPLES = SURVEY + "samples"  # in each class, or in all
CATEGORIES = SURVEY + "categories"  # of a table: the samples in each, column after column
BANDS = SURVEY + "bands"  # as MOMENTS, for the log-mel bands of the raw values

# The first row of each is 1 where a figure is known, and all are 0 where not. So a gateway can add them up.
LEVELS = OUTLINE + "levels"  # [3, columns]: known, mean, deviation
SIZES = OUTLINE + "sizes"  # [2, groups, columns]: known, logarithm of the size. A signal's roughness is one more.

RESOLUTION = 1e-6  # a spread below this share of a channel's mean is float32 rounding: the channel is constant


def channel_count(data: Data) -> int:
    """Of a survey, in which a regression's target comes after the input's."""
    return data.sample_shape[0] + (data.task == "regression")


def columns(data: Data) -> list[str]:
    """What is outlined. A category's index has no unit, nor has a pixel, and the channels of arrays count as one."""
    inputs = ["the data"] if data.kind == "arrays" else data.channels
    return [*inputs, *[data.label] * (data.task == "regression")] if data.kind != "images" else []
