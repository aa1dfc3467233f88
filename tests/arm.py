"""A 64-bit Arm Python with the agent's dependencies, run by QEMU as a Raspberry Pi 3's or Zero 2's Cortex-A53."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLATFORMS = ("manylinux2014", "manylinux_2_17", "manylinux_2_26", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34")

# ONNX Runtime reads this file, and crashes if it describes the host's cores.
CPUINFO = """\
processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4

"""


def system():
    """The emulated system's folder. It is built once, inside this environment, and leaves the host's packages alone."""
    recipe = Path(__file__).read_bytes() + (ROOT / "constraints.txt").read_bytes()
    root = Path(sys.prefix) / f"arm64-{hashlib.sha256(recipe).hexdigest()[:8]}"
    if not (root / "proc" / "cpuinfo").exists():
        shutil.rmtree(root, ignore_errors=True)
        _unpack_debian(root)
        _install_wheels(root)
        (root / "proc").mkdir()
        (root / "proc" / "cpuinfo").write_text(CPUINFO)
    return root


def python(qemu, folder):
    """A script that stands in for the emulated interpreter, also as the `sys.executable` that starts the worker."""
    root, script = system(), folder / "arm-python"
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    path = ":".join([str(root / "wheels"), *(str((ROOT / package).parent) for package in packages)])
    script.write_text(
        f'#!/bin/sh\nexport PYTHONHOME="{root}/usr" PYTHONPATH="{path}" OPENBLAS_CORETYPE=CORTEXA53\n'
        f'exec "{qemu}" -cpu cortex-a53 -L "{root}" -0 "$0" "{root}/usr/bin/python3" "$@"\n'
    )
    script.chmod(0o755)
    return script


def _unpack_debian(root):
    state = root / "apt"
    for folder in "lists", "archives":
        (state / folder / "partial").mkdir(parents=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    shutil.rmtree(state)


def _install_wheels(root):
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    options = [f"--target={root / 'wheels'}", f"--python-version={version}", "--only-binary=:all:"]
    options += [f"--platform={platform}_aarch64" for platform in PLATFORMS]
    wanted = ["-c", ROOT / "constraints.txt", *PROJECT["project"]["dependencies"]]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *wanted], check=True)
