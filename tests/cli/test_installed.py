"""fedge as users get it: built, installed in an environment of its own, and run away from the checkout."""

import re
import runpy
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import onnxruntime
import pytest

from brokers import Mosquitto
from fedge import Fleet, load_job
from processes import eventually

ROOT = Path(__file__).resolve().parents[2]


def install(folder, *arguments, borrow_dependencies=False):
    """A new environment's Python. It may see this one's libraries, which spares a copy of torch, but not its fedge."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    if borrow_dependencies:
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        arguments = "--no-deps", "--no-build-isolation", "--ignore-installed", *arguments
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *arguments], check=True)
    found = subprocess.check_output([python, "-c", "import fedge; print(fedge.__file__)"], cwd=folder, text=True)
    assert found.startswith(str(folder))
    return python


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "-q", "--wheel", "--no-isolation", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def board(tmp_path_factory, wheel):
    """The Python of a board that has the agent alone."""
    python = install(tmp_path_factory.mktemp("board"), wheel, "--only-binary=:all:", "-c", ROOT / "constraints.txt")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True, check=False).returncode
    return python


def test_hapt_trains_on_30_torch_free_agents_through_mosquitto(fedge, board, hapt, shared, mosquitto_program, tmp_path):
    job, fleet = shared / "jobs" / "hapt.toml", Fleet(tmp_path / "fleet")
    second = "model.name=mlp", "training.schedule=sync", "training.rounds=9", "export.calibrate=false"
    with Mosquitto(mosquitto_program) as broker:
        fedge.start("coordinator", job, "--dir=fleet", "--broker", broker.url)
        agents = [
            fedge.start(
                "agent", "--join", fleet.enroll(path.name, broker=broker.url), "--data", path, "--dir", path.name,
                python=board,
            )
            for path in sorted(hapt.iterdir())
        ]  # fmt: skip
        eventually(lambda: fleet.status().run)
        fleet.submit(load_job(job, second))
        eventually(lambda: fleet.status().state in ("done", "failed"), 500)
        assert [agent.poll() for agent in agents] == [None] * 30

    default, other = fleet.runs()
    fedge.ok("export", "--dir=fleet", "--run=1", "-o", "model.onnx")
    correct, total = runpy.run_path(str(ROOT / "examples/hapt/score.py"))["score"](tmp_path / "model.onnx", hapt)
    assert (default.holdout_samples, default.holdout["accuracy"]) == (total, correct / total)
    assert correct / total >= 0.88
    assert fedge.ok("predict", "model.onnx", hapt / "subject02", python=board).count('"label":"laying"') > 40

    fedge.ok("simulate", job, "--data", hapt, "--dir=simulated", *(f"--set={each}" for each in second))
    assert fedge.status("simulated")["model_sha256"] == other.model_sha256
    assert (other.state, other.parameters) == ("done", 768 * 200 + 200 + 200 * 200 + 200 + 200 * 6 + 6)
    assert other.holdout["accuracy"] > 0.6


def test_a_board_says_what_to_install_for_the_coordinators_commands(fedge, board):
    done = fedge.run("submit", "job.toml", "--dir=fleet", python=board)
    assert (done.returncode, 'pip install ".[coordinator]"' in done.stderr) == (1, True)


def test_an_install_from_git_has_the_wheels_files(wheel, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    install(tmp_path, f"git+{ROOT.as_uri()}", "--no-compile", borrow_dependencies=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    uncommitted = subprocess.check_output(["git", "status", "--short", "--untracked-files"], cwd=ROOT, text=True)
    missing = [name for name in ZipFile(wheel).namelist() if not (packages / name).is_file()]
    assert [name for name in missing if name not in uncommitted] == []


def test_the_demo_runs_from_an_installed_copy(fedge, wheel, tmp_path):
    report = fedge.ok("demo", python=install(tmp_path / "env", wheel, borrow_dependencies=True))
    assert float(re.search(r"never trained: ([\d.]+)%", report)[1]) > 90
    assert int(re.search(r"(\d+) times fewer", report)[1]) > 20
    assert "synthetic" in report
    assert onnxruntime.InferenceSession(tmp_path / "fedge-demo" / "model.onnx").get_inputs()[0].shape[1:] == [3, 128]
