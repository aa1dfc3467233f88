"""Live cameras: their URLs, their connections, and what they leave in the store."""

import logging
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec import json
from msgspec.structs import replace
from PIL import Image

from fedge_agent import origins
from fedge_agent.camera import feed
from fedge_agent.camera.feed import Feed
from fedge_agent.camera.url import PASSWORD_VARIABLE, Camera
from fedge_agent.data import images
from fedge_agent.sensing import hand
from fedge_agent.sensing.blocks import Block, Pictures
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.store import Store
from fedge_core.errors import DataError
from fedge_core.job import Data
from films import PASSWORD, USER, number_of, numbered, write
from processes import eventually

SPEC = Data(kind="images", shape=(3, 60, 80), classes=("a", "b"))


@pytest.fixture
def film(tmp_path):
    return write(tmp_path / "a film.mp4", map(numbered, range(50)), gop=5)


def until(shots, condition):
    """The frames that came meanwhile."""
    found = []
    eventually(lambda: found.extend(filter(None, [next(shots)])) or condition(found), 60)
    return found


def numbers(shots):
    return [number_of(Image.open(BytesIO(shot.jpeg))) for shot in shots]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("rtps://me:hunter2@127.0.0.1/a", "no kind that fedge reads"),
        ("rtsp:/me:hunter2@127.0.0.1/a", "no kind that fedge reads"),
        ("video://me:hunter2@127.0.0.1/a", "takes a path"),
        ("rtsp://me:hunter2#x@127.0.0.1/a", "# as %23"),
        ("rtsp://me:hunter2/a", "must be like"),
        ("rtsp://me:hunter2@/a", "must be like"),
        ("rtsp://127.0.0.1/a?password=x#hunter2", "are every, size, store"),
        ("rtsp://me:hunter2@127.0.0.1/a?every=2", "write #every="),
        ("rtsp://me:hunter2@127.0.0.1/a#every=nan", "every= must be"),
        ("v4l2:///dev/video0?capture=big", "such as 640x480"),
        ("v4l2:///dev/video0?store=3", "1MB or more"),
        ("video:///no/such.mp4", "no video file"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(DataError, match=cause) as caught:
        origins.resolved(url)
    assert "hunter2" not in str(caught.value)


def test_only_the_host_of_a_network_camera_is_shown():
    url = "RTSP://me:hunter2@[::1]:8554/key=hunter2?token=hunter2#every=2"
    assert origins.shown(origins.resolved(url)) == "rtsp://[::1]:8554"
    assert "hunter2" not in repr(Camera.parse(url))
    assert Camera.parse(url).target == "rtsp://me:hunter2@[::1]:8554/key=hunter2?token=hunter2"


def test_a_camera_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("fedge_agent.camera.url.find_spec", lambda _: None)
    with pytest.raises(DataError, match=r'pip install "\.\[camera\]"'):
        origins.resolved("v4l2:///dev/video0")


def test_only_the_recorder_loads_pyav():
    code = "import sys, fedge_agent.service, fedge_agent.predict, fedge_agent.worker; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_video_is_replayed_at_its_own_pace_for_ever(film):
    with closing(Feed(Camera.parse(f"video://{film}?every=0.4&size=60"), 100).shots()) as shots:
        began = feed.uptime()
        found = until(shots, lambda found: len(found) == 7)
    assert numbers(found) == [0, 10, 20, 30, 40, 0, 10]
    assert found[-1].time - began >= 2.4
    assert found[0].about == Pictures(80, 60)


def test_a_stream_is_taken_up_again_after_its_server_dies_or_freezes(rtsp, film, monkeypatch, caplog):
    monkeypatch.setattr(feed, "SILENCE", 2.0)
    monkeypatch.setattr(feed, "LONGEST_WAIT", 0.5)
    caplog.set_level(logging.DEBUG)
    source = Feed(Camera.parse(f"{rtsp.url}#every=0.2"), 100)
    with closing(source.shots()) as shots:
        until(shots, lambda _: "Connection refused" in caplog.text)
        rtsp.start(film)
        found = until(shots, lambda found: len(found) == 4)
        assert {number % 5 for number in numbers(found)} == {0}
        rtsp.stop()
        until(shots, lambda _: not source.counts["connected"])
        rtsp.start(film)
        found += until(shots, lambda found: found and not found[-1].follows)
        rtsp.server.send_signal(signal.SIGSTOP)
        until(shots, lambda _: not source.counts["connected"])
        rtsp.server.send_signal(signal.SIGCONT)
        found += until(shots, lambda found: found and not found[-1].follows)
    assert source.counts["reconnects"] >= 2
    assert max(numbers(found)) < 50
    assert "s3cret" not in caplog.text


def test_a_wrong_password_is_named_and_the_right_one_may_be_in_the_environment(rtsp, film, monkeypatch, caplog):
    rtsp.start(film)
    url = f"rtsp://{USER}@127.0.0.1:{rtsp.port}/cam"
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    with closing(Feed(Camera.parse(url), 1).shots()) as shots:
        until(shots, len)
    monkeypatch.setenv(PASSWORD_VARIABLE, "hunter2")
    with closing(Feed(Camera.parse(url), 1).shots()) as shots:
        assert not until(shots, lambda _: "refuses the login" in caplog.text)
    assert "hunter2" not in caplog.text


def test_a_v4l2_camera_is_recorded_across_an_unplugging(tmp_path, monkeypatch, capfd):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    driver, device = tmp_path / "v4l2.so", tmp_path / "video0"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", driver, Path(__file__).with_name("v4l2.cpp")], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(driver))
    with origins.recording(f"v4l2://{device}?every=0.1&capture=160x120&format=yuyv422", tmp_path) as counts:
        eventually(lambda: "not plugged in" in capfd.readouterr().err, 60)
        device.touch()
        eventually(lambda: counts().get("samples", 0) >= 4, 60)
        device.unlink()
        eventually(lambda: not counts()["connected"], 60)
        device.touch()
        eventually(lambda: counts()["reconnects"] == 1, 60)
        assert not any("video0" in " ".join(child.cmdline()) for child in psutil.Process().children())
        with hand.labelling(tmp_path, "a") as recording:
            before = counts()["samples"]
            eventually(lambda: counts()["samples"] > before + 10, 60)
    with Store(tmp_path) as store:
        greys = [np.mean(Image.open(BytesIO(store.read(at, at + 1)))) for at in range(1, 5)]
    assert greys == pytest.approx(np.arange(0, 20, 5) * 255 / 219, abs=2)
    assert len(origins.source_of("v4l2://video0", tmp_path).dataset(SPEC, 0.2).all) == recording.samples


def store_frames(folder, labels, limit=10**9):
    blocks = []
    for number, label in labels.items():
        Image.fromarray(numbered(number)).save(jpeg := BytesIO(), "JPEG")
        blocks.append(Block(json.encode(Pictures(160, 120)), jpeg.getvalue(), 1, number, number, True, label))
    with Store(folder) as store:
        store.append(blocks, limit, Clock("boot", 1000.0, True))


def seen(samples):
    x, y = samples.take(np.arange(len(samples)))
    return [number_of(each.transpose(1, 2, 0).astype(np.uint8)) for each in x], y.tolist()


def test_frames_that_are_labelled_later_join_the_data(tmp_path):
    source = origins.source_of("rtsp://127.0.0.1", tmp_path)
    store_frames(tmp_path, dict.fromkeys(range(30), ""))
    with pytest.raises(DataError, match="nothing is labelled yet"):
        source.dataset(SPEC, 0.2)
    with Store(tmp_path) as store:
        for start, stop, label in (1001.5, 1006.5, "B"), (1019.5, 1024.5, "a"), (1024.5, 1026.5, "other"):
            store.label(start, stop, label)
        (tmp_path / "6.jpg").write_bytes(store.read(7, 8))
    data = source.dataset(SPEC, 0.2)
    assert seen(data.train) == ([2, 3, 4, 5, 20, 21, 22, 23], [1] * 4 + [0] * 4)
    assert seen(data.validation) == ([6, 24], [1, 0])
    assert (data.validation.take(np.arange(1))[0] == images.decoded(tmp_path / "6.jpg", SPEC).pixels).all()
    assert data.notes[0].startswith("left out 2 frames whose label is not among the job's classes")
    assert "enlarged 10 frames" in source.dataset(replace(SPEC, shape=(1, 128, 128)), 0.2).notes[0]
    found = source.describe()
    assert (found.folders, found.shapes) == ({"B": 5, "a": 5, "other": 2}, {"3x120x160": 12})
    with pytest.raises(DataError, match="a camera gives images"):
        source.dataset(Data(channels=("x",), window=4, classes=("a", "b")), 0.2)


def test_frames_evicted_during_a_round_are_stood_in_for_by_their_class(tmp_path):
    store_frames(tmp_path, {number: "ab"[number % 2] for number in range(100)})
    data = origins.source_of("rtsp://127.0.0.1", tmp_path).dataset(SPEC, 0.2)
    store_frames(tmp_path, {}, limit=150_000)
    found, classes = seen(data.all)
    assert min(found) > 0
    assert [number % 2 for number in found] == classes == [0, 1] * 50
