"""One trial of `aggregation.py`, run in its folder: python aggregate.py PREFIX UPDATES DISTINCT SAMPLES"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

from fedge_coordinator.aggregation.aggregate import Aggregate
from fedge_core.plan import unpack_program

if __name__ == "__main__":
    prefix, (updates, distinct, samples) = sys.argv[1], map(int, sys.argv[2:])
    program, model = unpack_program(Path(f"{prefix}.program").read_bytes()), dict(np.load("start.npz"))
    start, size = perf_counter(), 0
    aggregate = Aggregate(program, "train", model, updates)
    for number in range(updates):
        paused = perf_counter()
        update = Path(f"{prefix}-{number % distinct}").read_bytes()
        start, size = start + perf_counter() - paused, size + len(update)
        aggregate.count(aggregate.read({"train": samples}, update), {})
    mean = aggregate.totals()
    for name in mean:
        mean[name] += model[name]
    seconds, status = perf_counter() - start, Path("/proc/self/status").read_text()
    np.savez("mean.npz", **mean)
    print(json.dumps({"update_bytes": size // updates, "seconds": seconds, "status": status}))
