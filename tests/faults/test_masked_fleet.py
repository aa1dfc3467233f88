"""Secure aggregation between real processes, over Mosquitto."""

import toys
from processes import eventually

NAMES = "d0", "d1", "d2", "d3"
SETTINGS = "privacy.secure_aggregation=true", "training.min_devices=4", "training.rounds=25"


def test_a_masked_run_survives_kills_on_both_sides_and_its_model_is_deployed_unscored(real):
    real.waves = real.folder / "trainers"
    for seed, name in enumerate(NAMES):
        toys.write_waves(real.waves / name, seed)
    agents = [real.agent(name) for name in NAMES]
    coordinator = real.coordinator(*SETTINGS)
    real.reach(2)
    agents[0].kill()  # under `sync` its place is held, so the run cannot end before it is back
    agents[0].wait()
    coordinator.kill()
    coordinator.wait()
    coordinator = real.coordinator(*SETTINGS, once=False)
    real.agent(NAMES[0])
    eventually(lambda: real.fleet.status().state in ("done", "failed"))

    status = real.fleet.status()
    assert (status.state, status.round) == ("done", 25), coordinator.output()
    assert status.validation["accuracy"] > 0.9
    assert [device.samples for device in status.devices] == [0] * 4
    options = "--data=trainers", "--dir=simulated", "--processes=1", "--set=evaluation.holdout=[]"
    simulation = real.fork("simulate", "job.toml", *options, *(f"--set={setting}" for setting in SETTINGS))
    assert simulation.wait() == 0, simulation.output()
    assert status.model_sha256 == real.status("simulated")["model_sha256"]

    deploy = real.fork("deploy", "--dir=fleet")
    assert deploy.wait() == 0, deploy.output()
    assert "they did not score it" in deploy.output()
    eventually(lambda: [device.release for device in real.fleet.status().devices] == [1] * 4)
