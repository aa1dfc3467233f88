"""The Python environments that the contenders run in. Each is built once, with pip, and then kept."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "benchmarks" / ".environment_cache"
FLOWER = "flwr==1.42.0", "torch==2.13.0"
# By default glibc may hand torch's buffers back to the kernel after every step, which slows torch by a third.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def python_of(name: str) -> Path:
    return CACHE / name / "bin" / "python"


def build(name: str) -> None:
    """A name that starts with "flower" gets Flower and torch, and any other fedge's agent. Each is a separate copy."""
    if name.startswith("flower"):
        _environment(name, " ".join(FLOWER), *FLOWER)
    else:
        _board(name)


def _board(name: str) -> None:
    """The wheel is built each time, so that the agent is always the checkout's."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "build", "-q", "--wheel", "--no-isolation", "-o", folder, ROOT]
        subprocess.run(command, check=True)
        [wheel], constraints = Path(folder).glob("*.whl"), ROOT / "constraints.txt"
        with ZipFile(wheel) as archive:
            [metadata] = (archive.read(file) for file in archive.namelist() if file.endswith("dist-info/METADATA"))
        needs = b"".join(line for line in metadata.splitlines() if line.startswith(b"Requires-Dist"))
        stamp = sha256(needs + constraints.read_bytes()).hexdigest()
        python = _environment(name, stamp, wheel, "--only-binary=:all:", "-c", constraints)
        _install(python, wheel, "--no-deps", "--force-reinstall")


def installed_bytes(python: Path) -> int:
    """The length of every file in the environment. It has no pip, and its interpreter is a link."""
    return sum(path.stat().st_size for path in python.parents[1].rglob("*") if path.is_file() and not path.is_symlink())


def evict(name: str) -> None:
    """Drop an environment's libraries from the page cache, as after a boot. What is cached affects what gets mapped."""
    for path in (CACHE / name).rglob("*.so*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _environment(name: str, stamp: str, *requirements: str | Path) -> Path:
    folder = CACHE / name
    python, done = python_of(name), folder / "built"
    if not (done.exists() and done.read_text() == stamp and python.exists()):
        print(f"building the environment {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
        _install(python, *requirements)
        done.write_text(stamp)
    return python


def _install(python: Path, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *arguments], check=True)
