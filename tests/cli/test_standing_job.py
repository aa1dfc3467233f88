"""A standing job over MQTT with a real agent: cycles, their releases, a new class, and the way back."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import toys
from brokers import free_port
from fedge import Fleet
from processes import eventually


def test_new_files_start_a_cycle_and_a_new_class_passes_its_canary_on_what_it_remembers(fedge, tmp_path):
    fleet, listen, data, stop = Fleet(tmp_path / "fleet"), f"127.0.0.1:{free_port()}", tmp_path / "data", Event()
    settings = {"training": {"rounds": 6}, "evaluation": {"holdout": [], "validation": 0.3}}
    continual = {"new_samples": 100, "every": "1s", "tolerance": 100}
    toys.write_waves(data / "1", 1, 1000, ["slow", "medium"])
    token = fleet.enroll("pump", broker=listen)
    fedge.start("agent", "--join", token, "--data", data, "--dir=pump", "--nice=0", "--remember=1MB")

    job = toys.job(data={"classes": ["slow", "medium"]}, continual=continual | {"deploy": True}, **settings)
    first = fleet.coordinate(job, listen=listen, once=True)
    assert (first.state, first.continual.run, first.rollout.state, first.rollout.serving) == ("done", 1, "done", 1)

    fleet.submit(toys.job(data={"classes": ["slow", "medium"]}, continual=continual, **settings))
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(fleet.coordinate, listen=listen, stop=stop)
        try:
            eventually(lambda: fleet.status().continual.new_samples == 0)
            assert "waiting for 100 new samples: the training devices have 0" in fedge.ok("status", "--dir=fleet")
            toys.write_waves(tmp_path / "2", 2, 1000, ["slow", "medium"])
            shutil.move(tmp_path / "2", data)
            eventually(lambda: fleet.status().continual.run == 2)
            assert 'the standing job "waves" is stopped' in fedge.ok("stop", "--dir=fleet")

            shutil.rmtree(data)
            toys.write_waves(data, 3, 1000, ["fast"])
            fleet.submit(toys.job(data={"classes": toys.CLASSES[::-1]}, model={"weights": "run:2"}, **settings))
            eventually(lambda: fleet.status(3).state in ("done", "failed"))
            deployed = fleet.deploy()
            assert (deployed.state, deployed.run, deployed.serving) == ("done", 3, 2)
            assert "chance" not in deployed.canaries[0].detail
            assert fleet.rollback().boards == {1: 1}
        finally:
            stop.set()
        serving.result()
