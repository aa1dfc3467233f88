"""What every benchmark ends with: tables on the terminal, and the same rows as JSON beside the machine's details."""

import argparse
import json
import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

RESULTS = Path(__file__).parent / "results"

Row = dict[str, Any]


def parser(description: str, data: str | None = None) -> argparse.ArgumentParser:
    """With `--out`, and with a required `--data` if `data` says what that is."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True, help=data)
    parser.add_argument("--out", type=Path, help="the JSON file to write [default: benchmarks/results/NAME.json]")
    return parser


def write(name: str, rows: list[Row], out: Path | None = None, **details: Any) -> None:
    """Print the rows and save them. `details`, and any list or dict in a row, go to the JSON file alone.

    A row whose columns differ from the previous row's starts a new table.
    """
    out = out or RESULTS / f"{name}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    result = {"benchmark": name, "machine": machine(), "versions": versions(), **details, "rows": rows}
    out.write_text(json.dumps(result, indent=2) + "\n")

    tables: list[Table] = []
    for row in rows:
        cells = {
            key.replace("_", " "): _cell(value) for key, value in row.items() if not isinstance(value, list | dict)
        }
        if not tables or list(cells) != [column.header for column in tables[-1].columns]:
            tables.append(Table(*cells))
        tables[-1].add_row(*cells.values())
    Console(width=150, markup=False).print(*tables)
    print(f"wrote {out}")


def machine() -> Row:
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return {
        "processor": processor,
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": platform.system(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in "fedge", "torch", "onnxruntime", "numpy":
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)
