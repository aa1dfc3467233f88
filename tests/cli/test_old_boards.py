"""The agent on the Pythons and libraries that boards come with."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from brokers import free_port
from fedge import Fleet, load_job
from processes import oldest_python

ROOT = Path(__file__).resolve().parents[2]
PROJECT = ROOT / "pyproject.toml"
NOT_ON_A_BOARD = "onnx", "onnxscript", "safetensors", "amqtt", "rich", "matplotlib", "threadpoolctl", "cryptography"


def uv(*arguments):
    """pip would read the requirements' markers for this Python, and not for the one that is asked about."""
    command = [sys.executable, "-m", "uv", "--no-python-downloads", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def resolved(version, platform, *options):
    target = "--python-version", version, "--python-platform", platform, "--python", sys.executable
    return uv("pip", "compile", PROJECT, "--only-binary=:all:", *target, *options)


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_the_agent_resolves_from_wheels_alone_on_arm(version):
    done = resolved(version, "aarch64-manylinux_2_35", "--extra=camera")  # JetPack 6's glibc; Bookworm's is newer
    assert done.returncode == 0, done.stderr
    assert ("onnxruntime==" in done.stdout, "tomli==" in done.stdout) == (True, version == "3.10")


def test_a_system_with_no_wheels_does_not_resolve():
    assert "onnxruntime" in resolved("3.11", "aarch64-unknown-linux-musl").stderr


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """Python 3.10, with the lowest version that is allowed of each of the agent's libraries."""
    system = oldest_python()
    python = tmp_path_factory.mktemp("oldest") / "bin/python"
    for arguments in (
        ("venv", "--python", system, python.parents[1]),
        ("pip", "install", "--python", python, "--only-binary=:all:", "--resolution=lowest-direct", "-r", PROJECT),
        ("pip", "install", "--python", python, "--no-deps", ROOT),
    ):
        assert (done := uv(*arguments)).returncode == 0, done.stderr
    version = subprocess.check_output(
        [python, "-c", "from fedge_core.runtime import VERSION; print(VERSION)"], text=True
    )
    assert f'"onnxruntime>={version.rpartition(".")[0]}"' in PROJECT.read_text()
    return python


def test_the_default_recipe_and_its_exports_run_on_the_oldest_libraries(fedge, oldest, waves, tmp_path):
    settings = ["model.args={}", "training.min_devices=1", "training.rounds=3", "evaluation.holdout=[]"]
    listen, fleet = f"127.0.0.1:{free_port()}", Fleet(tmp_path / "fleet")
    token = fleet.enroll("d2", broker=listen)
    overrides = (f"--set={each}" for each in (*settings, "export.calibrate=true"))
    coordinator = fedge.start("coordinator", "job.toml", "--dir=fleet", "--once", "--listen", listen, *overrides)
    agent = fedge.start("agent", "--join", token, "--data", waves / "d2", "--dir=board", python=oldest)
    assert coordinator.wait(400) == 0, coordinator.output() + agent.output()

    shutil.copytree(waves / "d2", tmp_path / "data" / "d2")
    newest = Fleet(tmp_path / "newest")
    newest.simulate(load_job(tmp_path / "job.toml", settings), tmp_path / "data")
    old, expected = ([entry.validation.metrics["loss"] for entry in run.history()[1:]] for run in (fleet, newest))
    assert old == pytest.approx(expected, rel=0.05, abs=0.002)
    assert old[-1] < old[0]

    for options in {}, {"int8": True}:
        fleet.export(tmp_path / "model.onnx", **options)
        old, expected = (
            [json.loads(line)["probabilities"]["fast"] for line in fedge.ok(*command, python=python).splitlines()]
            for command, python in (
                (("predict", "model.onnx", waves / "d0"), each) for each in (oldest, sys.executable)
            )
        )
        assert len(old) > 100
        assert old == pytest.approx(expected, abs=0.03 if options else 1e-4)


def test_the_torch_engine_needs_nothing_of_the_coordinators():
    hidden = f"import sys; sys.modules.update(dict.fromkeys({(*NOT_ON_A_BOARD, 'transformers', 'fedge_export')}))"
    subprocess.run([sys.executable, "-c", f"{hidden}; import fedge.main, fedge_learning.torch_engine"], check=True)
