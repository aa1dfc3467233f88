"""One trial of `aggregation.py`, run in its folder: python aggregate.py legacy|messages UPDATES DISTINCT SAMPLES"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server.strategy.aggregate import aggregate_inplace
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

if __name__ == "__main__":
    path, (updates, distinct, samples) = sys.argv[1], map(int, sys.argv[2:])
    models = (list(np.load(f"flower-real-{number % distinct}.npz").values()) for number in range(updates))
    if path == "legacy":
        results = [(None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(each), samples, {})) for each in models]
        size, start = sum(map(len, results[0][1].parameters.tensors)), perf_counter()
        mean = aggregate_inplace(results)
    else:
        metrics = MetricRecord({"num-examples": samples})
        records = [RecordDict({"arrays": ArrayRecord(each), "metrics": metrics}) for each in models]
        size, start = sum(len(array.data) for array in records[0]["arrays"].values()), perf_counter()
        mean = aggregate_arrayrecords(records, "num-examples")
    seconds, status = perf_counter() - start, Path("/proc/self/status").read_text()
    arrays = mean if path == "legacy" else mean.to_numpy_ndarrays()
    np.savez("mean.npz", **dict(zip(np.load("start.npz"), arrays, strict=True)))
    print(json.dumps({"update_bytes": size, "seconds": seconds, "status": status}))
