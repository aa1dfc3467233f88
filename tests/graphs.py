"""One store of traced graphs behind every fleet's own, so that the tests trace each model once between them.

A graph that comes from it is still checked against torch, and is then written to the fleet's folder.
"""

import os
from pathlib import Path

from fedge_coordinator.programs import quantizing
from fedge_export import compiler
from fedge_export.cache import cached

FOLDER = "FEDGE_TEST_GRAPHS"  # the variable that names it; without it nothing is shared


def shared(folder, key, examples, make, check):
    behind = Path(os.environ[FOLDER]) if FOLDER in os.environ else None
    return cached(folder, key, examples, lambda: cached(behind, key, examples, make, check), check)


def share():
    compiler.cached = quantizing.cached = shared
