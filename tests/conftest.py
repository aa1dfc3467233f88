import gc
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

import graphs
import toys
from processes import Processes

SHARED = Path(__file__).resolve().parents[2] / "shared"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand processes would compile fedge anew
sys.dont_write_bytecode = False
gc.set_threshold(50_000)  # or the collector goes through torch's million objects time and again
if (memory := os.statvfs("/dev/shm")).f_bavail * memory.f_frsize > 4 << 30 and not memory.f_flag & os.ST_NOEXEC:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")  # where syncs cost nothing


def pytest_collection_modifyitems(items):
    """The tutorial is one long test, which would otherwise run last and alone."""
    items.sort(key=lambda item: item.path.name != "test_tutorial.py")


@pytest.fixture(scope="session", autouse=True)
def _shared_graphs(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    os.environ[graphs.FOLDER] = str((base if worker_id == "master" else base.parent) / "shared-graphs")
    graphs.share()


@pytest.fixture
def own_graphs(monkeypatch):
    """For a test of tracing or of its cache."""
    monkeypatch.delenv(graphs.FOLDER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has everything that the tests need, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data sets in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def hapt(shared, tmp_path_factory):
    """The folder of HAPT's 30 subjects."""
    folder = tmp_path_factory.mktemp("data")
    with tarfile.open(shared / "data" / "hapt.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "hapt"


@pytest.fixture(scope="session")
def mosquitto_program():
    program = shutil.which("mosquitto", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if not program:
        pytest.skip("needs mosquitto (apt-get install mosquitto)")
    return program


@pytest.fixture(scope="session")
def waves(tmp_path_factory):
    """A small fleet's data, which tests only read."""
    return toys.write_fleet(tmp_path_factory.mktemp("waves"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny backbone, a fleet's pictures, and a cache for what is made of them."""
    import pretrained

    folder = tmp_path_factory.mktemp("tiny")
    pretrained.write_backbone(folder / "dino")
    pretrained.write_fleet(folder / "data")
    (folder / "graphs").mkdir()
    return folder


@pytest.fixture
def fedge(tmp_path):
    """Runs commands in the test's own folder, where job.toml is the small job."""
    (tmp_path / "job.toml").write_text(toys.JOB)
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture
def rtsp(tmp_path):
    """A network camera, yet to be started."""
    from films import RtspCamera

    if not (program := shutil.which("mediamtx")):
        pytest.skip("needs mediamtx (from conda-forge)")
    camera = RtspCamera(program, tmp_path)
    yield camera
    camera.stop()
