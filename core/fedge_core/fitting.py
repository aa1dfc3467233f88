"""What comes with a release so that each board can fit some of its tensors for itself. docs/personal.md tells more.

A board runs a plan that rewrites those tensors. The `baker` turns them into the constants that the release's file
holds, with batch norm folded and weights rounded, and the board writes these over their places in a copy of the file.
So its own model is one plain ONNX file, of the release's size and speed, and making it takes no ONNX library.
"""

from msgspec import Struct

from fedge_core.plan import Program, Split, Stage

ANSWER = "answer/"  # starts the name of a tensor that is the release's own output of that name, for the batch
DOUBT = "local/doubt"  # a plan refuses its own fit by setting this to the number of one of its `doubts`, from 1
SLOT = "slot/"  # starts the name of each of the baker's outputs


class FitPlan(Struct, frozen=True, kw_only=True):
    name: str
    stages: tuple[Stage, ...]
    least: dict[Split, int]  # samples, without which it is not tried
    unlabelled: bool  # whether its split "train" holds the samples with no label too
    checked: bool  # whether its result is served only if it is no worse on the board's validation data
    doubts: tuple[str, ...]
    again: float  # the share of its samples that must be new for another fit; at 0, one that is served stands


class Kit(Struct, frozen=True, kw_only=True):
    plans: tuple[FitPlan, ...]  # a board takes the first for which it has the samples
    program: Program  # their graphs and tensors
    series: int  # of the run whose kept tensors a first fit starts with
    values: bytes  # the global tensors that are read, but for those in `within`
    within: dict[str, int]  # tensors that stand in the release's file as they are, and where
    baker: bytes
    slots: tuple[int, ...]  # where each of its outputs goes in the file
