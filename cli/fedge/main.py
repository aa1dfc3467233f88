"""The `fedge` command: gathers its subcommands, and turns errors into one line and an exit status."""

import atexit
import gc
import logging
import os
import signal
import sqlite3
import sys
from importlib import import_module
from pkgutil import iter_modules

from fedge import commands, logs, stderr
from fedge.commands import app
from fedge_coordinator.database import RESTORE
from fedge_core.errors import FedgeError

COORDINATOR_EXTRA = {
    "torch",
    "onnx",
    "onnxscript",
    "safetensors",
    "threadpoolctl",
    "amqtt",
    "cryptography",
    "rich",
    "matplotlib",
    "bokeh",
    "prometheus_client",
    "tornado",
    "scipy",
    "dp_accounting",
}
LOAD_TORCH = {"compare", "coordinator", "demo", "deploy", "export", "simulate", "submit"}

for module in iter_modules(commands.__path__):
    import_module(f"{commands.__name__}.{module.name}")


def main() -> None:
    # torch is a million objects, which the collector would go through time and again as they load and as Python ends.
    if LOAD_TORCH.intersection(sys.argv[1:2]):
        gc.set_threshold(10_000)  # no higher, since paho leaves a cycle behind for each message
        atexit.register(gc.freeze)
    stderr.screen()
    logs.as_text()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fedge")
    except (FedgeError, OSError, sqlite3.DatabaseError, ModuleNotFoundError) as error:
        if os.environ.get("FEDGE_DEBUG"):
            raise
        logging.getLogger(__name__).error(_explained(error))
        sys.exit(1)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, sqlite3.DatabaseError):
        return f"the fleet's store cannot be used: {error}" + f"; {RESTORE}" * (type(error) is sqlite3.DatabaseError)
    if isinstance(error, ModuleNotFoundError) and error.name in COORDINATOR_EXTRA:
        extra = "gateway" if "gateway" in sys.argv[1:3] else "coordinator"
        return f'this command needs {error.name}; in fedge\'s source folder, run: pip install ".[{extra}]"'
    return str(error)
