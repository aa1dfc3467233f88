"""Starts the agent's other processes. `confinement.py` has what each then does to itself."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path


def spawn(
    module: str, *args: str, cwd: Path | str, env: Mapping[str, str] | None, stdin: int, stdout: int | None = None
) -> subprocess.Popen[bytes]:
    """A session of its own keeps Ctrl-C away from it. Python imports from `cwd`, which must hold no stray files."""
    command = [sys.executable, "-m", module, *args]
    return subprocess.Popen(command, stdin=stdin, stdout=stdout, cwd=cwd, env=env, start_new_session=True)


def worker_environment(threads: int) -> dict[str, str]:
    counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return os.environ | counts | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
