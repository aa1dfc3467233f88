"""On an agent's PYTHONPATH, this makes its worker append each training step's CPU seconds to the file STEP_TIMES."""

import os
import sys
from pathlib import Path
from time import process_time

if "fedge_agent.worker" in sys.orig_argv:
    from fedge_agent.onnx_engine import OnnxEngine

    run, times = OnnxEngine.run, Path(os.environ["STEP_TIMES"]).open("ab", buffering=0)  # noqa: SIM115

    def timed(self, graph, tensors, noise):
        start = process_time()
        changed = run(self, graph, tensors, noise)
        if graph == "step":
            times.write(b"%f\n" % (process_time() - start))
        return changed

    OnnxEngine.run = timed
