"""One store of traced graphs behind every fleet's own, so that the tests trace each model once between them.

A graph that comes from it is still checked against torch, and is then written to the fleet's folder.
"""

import logging
import os
from functools import cache
from pathlib import Path

from torch.onnx._internal.exporter._registration import ONNXRegistry

from fedge_coordinator.programs import quantizing
from fedge_export import compiler, template
from fedge_export.cache import cached

FOLDER = "FEDGE_TEST_GRAPHS"  # the variable that names it; without it nothing is shared


def shared(folder, key, examples, make, check):
    behind = Path(os.environ[FOLDER]) if FOLDER in os.environ else None
    return cached(folder, key, examples, lambda: cached(behind, key, examples, make, check), check)


def share():
    compiler.cached = quantizing.cached = shared
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))  # 0.3 s for each export


def warm():
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    ONNXRegistry.from_torchlib(opset_version=template.OPSET)
