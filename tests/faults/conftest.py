from functools import partial

import pytest

from faults.harness import RealFleet


@pytest.fixture(scope="session")
def real_fleet(mosquitto_program, waves):
    """Makes a `RealFleet` of a folder, and of lines for Mosquitto as `config`."""
    return partial(RealFleet, program=mosquitto_program, waves=waves)


@pytest.fixture
def real(real_fleet, tmp_path):
    with real_fleet(tmp_path) as fleet:
        yield fleet
