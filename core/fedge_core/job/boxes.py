"""The shapes of detection, on which boards and the coordinator agree.

An image's label is float32 [slots, COLUMNS]: left, top, right and bottom in fractions of the image, then these two.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedge_core.job.data import Data

CLASS, DIFFICULT, COLUMNS = 4, 5, 6
EMPTY = -1  # the class of a slot with no box
USUAL_BOXES, MOST_BOXES = 100, 500
USUAL_SCORE = 0.3
STRIDE = 8  # pixels from one of a detector's cells to the next


def cells_in(height: int, width: int) -> tuple[int, int]:
    """Rows and columns. The last of each may jut out."""
    return -(-height // STRIDE), -(-width // STRIDE)


def answers_in(data: "Data") -> int:
    """The boxes that a model gives for each image."""
    rows, columns = cells_in(*data.shape[1:])
    return min(data.box_slots, rows * columns * len(data.classes))
