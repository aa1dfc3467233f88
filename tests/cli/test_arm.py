import shutil
import subprocess

import pytest

import arm
from brokers import free_port
from fedge import Fleet, load_job


def test_an_agent_on_an_emulated_cortex_a53_trains_as_one_on_this_machine_does(fedge, waves, tmp_path):
    if not (qemu := shutil.which("qemu-aarch64-static")) or not shutil.which("apt-get"):
        pytest.skip("needs Debian's qemu-user-static")
    python = arm.python(qemu, tmp_path)
    assert subprocess.check_output([python, "-c", "import os; print(os.uname().machine)"], text=True) == "aarch64\n"

    # The default model, whose patches are low-rank factors: the board must decode them to the coordinator's very bits.
    settings = ["model.args={}", "training.min_devices=1", "training.rounds=3", "evaluation.holdout=[]"]
    listen, fleet = f"127.0.0.1:{free_port()}", Fleet(tmp_path / "fleet")
    token = fleet.enroll("d0", broker=listen)
    coordinator = fedge.start(
        "coordinator", "job.toml", "--dir=fleet", "--once", "--listen", listen, *(f"--set={s}" for s in settings)
    )
    agent = fedge.start("agent", "--join", token, "--data", waves / "d0", "--dir=board", python=python)
    assert coordinator.wait(400) == 0, coordinator.output() + agent.output()

    shutil.copytree(waves / "d0", tmp_path / "data" / "d0")
    native = Fleet(tmp_path / "native")
    native.simulate(load_job(tmp_path / "job.toml", settings), tmp_path / "data")
    emulated, expected = ([entry.validation.metrics["loss"] for entry in run.history()[1:]] for run in (fleet, native))
    assert emulated == pytest.approx(expected, rel=0.05)
    assert emulated[-1] < 0.8 * emulated[0]
