"""What `fedge init` makes of files. No model is trained here."""

import wave

import numpy as np
import pytest
import tomllib
from PIL import Image

import fedge
from fedge_agent.data.files import load
from fedge_learning.advice import Wishes, advise, values_needed
from fedge_learning.front import front_of

RANDOM = np.random.default_rng(0)


def write(path, header=True, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [list(columns)] * header + [*zip(*columns.values(), strict=True)]
    quoted = (['"' + str(cell).replace('"', '""') + '"' for cell in row] for row in rows)
    path.write_text("".join(",".join(row) + "\n" for row in quoted))
    return path


def noise(rows):
    return RANDOM.normal(size=rows).round(3)


def signal(rows):
    return (np.sin(np.arange(rows) / 3) + noise(rows) / 20).round(3)


def cycle(values, rows):
    return RANDOM.permutation(np.resize(values, rows))


def write_sound(path, rate, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(RANDOM.integers(-999, 999, frames).astype("<i2").tobytes())


def clinic(folder, devices=4):
    for number in range(devices):
        outcome = cycle(["well", "ill", "ill"], 90)
        write(
            folder / f"site{number}" / "visits.csv",
            No=range(90),
            seen=[f"2024-03-01 10:{row // 2:02}:{row % 2 * 30:02}" for row in range(90)],
            year=cycle([2023, 2024], 90),
            month=cycle(range(1, 13), 90),
            day=cycle(range(1, 29), 90),
            patient_id=cycle(range(500, 545), 90),
            site=[f"s{number}"] * 90,
            remark=[f"note {number} {row} x" for row in range(90)],
            code=(outcome == "ill") * 1,
            age=np.where(np.arange(90) % 9, RANDOM.integers(20, 80, 90).astype(str), "NA"),
            smoker=cycle(["yes", "no"], 90),
            outcome=outcome,
        )
    return folder


def test_a_table_keeps_only_the_columns_that_can_be_learnt_from(tmp_path):
    advice = fedge.init(clinic(tmp_path))
    data = advice.job.data
    assert (data.kind, data.label, data.classes) == ("table", "outcome", ("ill", "well"))
    assert (data.channels, data.categories) == (("age",), {"smoker": ("no", "yes")})
    assert advice.job.evaluation.holdout == ("site3",)
    assert advice.found["missing"] == "age 11%"
    assert "code: the label in another form" in advice.found["left out"]
    assert len(load(tmp_path / "site3", data, 0.15).all) == 90


def test_what_may_leave_the_boards_gives_the_same_job(tmp_path):
    advice = fedge.init(clinic(tmp_path))
    shown = values_needed({name: found.public() for name, found in advice.devices.items()}, Wishes())
    assert shown == ("outcome", "smoker")
    public = {name: found.public(shown) for name, found in advice.devices.items()}
    assert advise(advice.job.name, public, Wishes()).job == advice.job
    grouped = advise("x", public, Wishes(holdout=["north"]), {"site0": "north", "site1": "north"})
    assert grouped.job.evaluation.holdout == ("north",) and "of 2 devices" in grouped.found["training"]


def test_held_out_data_shapes_nothing(tmp_path):
    before = fedge.init(clinic(tmp_path), holdout=["site3"])
    write(tmp_path / "site3" / "visits.csv", smoker=cycle(["pipe", "no"], 900), outcome=cycle(["ill", "cured"], 900))
    after = fedge.init(tmp_path, holdout=["site3"])
    assert after.text == before.text
    assert after.problems == ("site3: has no column age, so it cannot take part unless data.optional lists that",)


def test_channels_that_some_devices_lack_are_optional(tmp_path):
    labels = np.repeat(["on", "off"], [200, 100])
    for number, extra in enumerate([["gyro", "debug"], ["gyro"], ["gyro"], [], ["gyros"], []]):
        columns = {name: signal(300) for name in ["acc", *extra]} | {"label": labels}
        columns |= {"code": np.repeat([1, 2], [200, 100])} if number < 2 else {}
        write(tmp_path / f"d{number}" / "rows.csv", **columns, **({"gyro": [""] * 300} if number == 5 else {}))
    write(tmp_path / "d6" / "rows.csv", acc=signal(300))
    advice = fedge.init(tmp_path, holdout=[])
    assert (advice.job.data.channels, advice.job.data.optional) == (("acc", "gyro"), ("gyro",))
    assert "d3: has no column gyro, and takes part without" in advice.problems
    assert "d4: has gyros where others have gyro; rename it, if they are the same" in advice.problems
    assert "# unlabelled = true" in advice.text


def test_the_only_holder_of_a_class_is_not_held_out(tmp_path):
    for name, classes in {"a": "xy", "b": "xy", "c": "xyz"}.items():
        write(tmp_path / name / "rows.csv", v=noise(60), label=cycle(list(classes), 60))
    advice = fedge.init(tmp_path)
    assert (advice.job.evaluation.holdout, advice.job.data.classes) == (("b",), ("x", "y", "z"))
    assert advice.problems == ("a: no samples of z",)


def test_devices_that_cannot_be_scored_are_named_and_not_held_out(tmp_path):
    def columns():
        return {"u": noise(60), "v": noise(60), "label": cycle(["x", "y"], 60)}

    for name in "abcdef":
        write(tmp_path / name / "rows.csv", **columns())
    write(tmp_path / "g" / "rows.csv", u=noise(60), label=cycle(["x", "y"], 60))
    write(tmp_path / "h" / "rows.csv", **columns() | {"label": [""] * 60})
    write(tmp_path / "i" / "rows.csv", header=False, **columns())
    advice = fedge.init(tmp_path)
    assert (advice.job.evaluation.holdout, advice.job.data.channels) == (("f",), ("u", "v"))
    assert sorted(problem[0] for problem in advice.problems) == ["g", "h", "i"]


def test_wear_is_learnt_from_windows_of_vibration(tmp_path):
    wear = np.arange(3000) / 3000
    data = fedge.init(write(tmp_path / "t.csv", a=np.sin(np.arange(3000)) * wear, wear=wear), label="wear").job.data
    assert (data.kind, data.task) == ("timeseries", "regression")


def test_a_rough_signal_of_unknown_rate_is_randomized_as_vibration(tmp_path):
    axes = {axis: np.sin(np.arange(20_000) * 1.3 + phase).round(3) for phase, axis in enumerate("xyz")}
    job = fedge.init(write(tmp_path / "t.csv", **axes, label=np.repeat(["good", "worn"], 10_000))).job
    assert job.methods == {"randomize": {"kind": "vibration"}}


def test_a_table_sorted_by_class_is_not_taken_for_a_signal(tmp_path):
    label = np.repeat([0, 1, 2], 1000)
    table = write(tmp_path / "t.csv", a=noise(3000) + 9 * label, b=noise(3000) - 9 * label, label=label)
    waves = write(tmp_path / "w.csv", a=signal(3000), b=signal(3000), label=label)
    hiss = write(tmp_path / "h.csv", a=noise(3000) * (1 + label), label=label)
    assert [fedge.init(path).job.data.kind for path in (table, waves, hiss)] == ["table", "timeseries", "timeseries"]
    assert fedge.init(waves, kind="table").job.data.kind == "table"


def test_timestamps_give_the_rate_and_name_a_device_with_another(tmp_path):
    for name, step in {"a": 40, "b": 40, "c": 10, "d": 40}.items():
        columns = {"millis": np.arange(4000) * step, "x": signal(4000), "state": np.repeat(["on", "off"], 2000)}
        write(tmp_path / name / "log.csv", **columns)
    advice = fedge.init(tmp_path)
    data = advice.job.data
    assert (data.channels, data.time, data.units, data.rate) == (("x",), "millis", {"millis": "ms"}, 25)
    assert data.window == 64  # the power of two nearest to 2.5 s
    assert advice.problems == ("c: has 100 rows a second, where the job has 25",)


def test_the_label_decides_the_task_and_can_be_given_by_position(tmp_path):
    path = write(tmp_path / "t.data", header=False, a=noise(99), b=noise(99), c=cycle([10, 2, -1], 99))
    assert fedge.init(path).job.data.classes == (-1, 2, 10)
    assert fedge.init(path, task="regression").job.data.task == "regression"
    data = fedge.init(path, label="1").job.data
    assert (data.task, data.label, data.channels) == ("regression", "column1", ("column2", "column3"))
    assert len(load(path, data, 0.15).all) == 99


def test_folders_are_classes_unless_they_look_like_devices(tmp_path):
    for name in "moves/walk", "moves/run", "plant/pump1", "plant/pump2":
        write(tmp_path / name / "log.csv", x=signal(2000), y=signal(2000))
    data = fedge.init(tmp_path / "moves").job.data
    assert (data.label_from, data.classes, data.channels) == ("folder", ("run", "walk"), ("x", "y"))
    assert fedge.init(tmp_path / "plant").job.data.task == "anomaly"
    with pytest.raises(fedge.FedgeError, match="give --label with one of x, y"):
        fedge.init(tmp_path / "plant", task="classification")
    assert fedge.init(tmp_path / "plant", folders=True).job.data.classes == ("pump1", "pump2")


def test_a_loggers_side_files_are_no_class(tmp_path):
    for name in "ann/walk", "ann/run", "bob/walk", "bob/run":
        write(tmp_path / name / "log.csv", x=signal(2000), y=signal(2000))
        write(tmp_path / name / "meta" / "device.csv", property=list("abcde"), value=list("fghij"))
    data = fedge.init(tmp_path, folders=True).job.data
    assert (data.kind, data.classes, data.channels) == ("timeseries", ("run", "walk"), ("x", "y"))


@pytest.mark.parametrize(("rate", "frames"), [(1000, 900), (8000, 600), (16000, 15000), (44100, 3000), (96000, 9000)])
def test_short_clips_are_one_sample_each_at_any_rate(tmp_path, rate, frames):
    for number in range(24):
        write_sound(tmp_path / ("yes", "no")[number % 2] / f"{number}.wav", rate, frames + number)
    job = fedge.init(tmp_path).job
    assert front_of(job).shape[0] == job.model.mel_bands >= 16
    assert 20 <= len(load(tmp_path, job.data, 0.15).all) <= 24


def test_clips_at_two_rates_are_read_whole_at_the_lower(tmp_path):
    for number in range(24):
        rate = (8000, 22050)[number // 12]
        write_sound(tmp_path / ("yes", "no")[number % 2] / f"{number}.wav", rate, rate)
    data = fedge.init(tmp_path).job.data
    assert (data.rate, data.window) == (8000, 8000)


def test_labels_that_are_no_classes_are_refused(tmp_path):
    shares = ["0%", "100%"] * 12 + [f"{number}%" for number in range(1, 70)]
    with pytest.raises(fedge.FedgeError, match="bare numbers"):
        fedge.init(write(tmp_path / "t.csv", a=noise(93), target=shares))
    np.savez(tmp_path / "a.npz", x=noise(60), y=np.eye(3)[cycle(range(3), 60)])
    with pytest.raises(fedge.FedgeError, match="one-hot"):
        fedge.init(tmp_path / "a.npz")


def test_a_cameras_images_keep_their_proportions(tmp_path):
    for number in range(20):
        (folder := tmp_path / ("cat", "dog")[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (160, 40)).save(folder / f"{number}.png")
    data = fedge.init(tmp_path).job.data
    assert (data.kind, data.shape, data.classes) == ("images", (1, 16, 64), ("cat", "dog"))


def test_arrays_take_their_classes_from_y(tmp_path):
    np.savez(tmp_path / "a.npz", x=RANDOM.random((600, 28, 28)), y=cycle(range(30), 600))
    job = fedge.init(tmp_path).job
    assert (job.data.shape, job.data.classes, job.model.name) == ((1, 28, 28), tuple(range(30)), "cnn2d")


def test_names_from_the_data_stay_text(tmp_path):
    odd = ['a"b\\', "] [model]", "x\x1b[2J\x7f", "température 😀", "# it's"]
    columns = {f"{name}.": cycle(odd, 200) for name in odd} | {"q\u2028[wire]\x85": ["same"] * 200}
    write(tmp_path / 'd"\n[wire]' / "t.csv", **columns, n=noise(200), label=np.resize(odd[:3], 200))
    advice = fedge.init(tmp_path, tmp_path / "job.toml")
    assert tomllib.loads(advice.text).keys() == {"name", "data", "model", "training", "evaluation"}
    data = fedge.load_job(tmp_path / "job.toml").data
    assert set(data.classes) == set(odd[:3])
    assert data.categories == {f"{name}.": tuple(sorted(odd)) for name in odd}
    assert all(line.isprintable() for line in fedge.starting.report(advice))


def test_an_existing_file_is_replaced_only_when_asked(tmp_path):
    (job := tmp_path / "job.toml").write_text("mine")
    with pytest.raises(fedge.FedgeError, match="--force"):
        fedge.init(clinic(tmp_path / "data", 1), job)
    assert job.read_text() == "mine"
    assert fedge.init(tmp_path / "data", job, force=True).job == fedge.load_job(job)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "outcom"}, 'did you mean "outcome"'),
        ({"label": "seen"}, "it is a timestamp"),
        ({"label": "smoker", "task": "regression"}, "holds text"),
        ({"label": "remark"}, "at least 10 rows"),
        ({"holdout": ["site7"]}, 'no domain "site7"'),
        ({"holdout": ["site0", "site1"]}, "no device to train"),
        ({"folders": True, "label": "age"}, "cannot go with"),
    ],
)
def test_a_wish_that_cannot_be_met_is_explained(tmp_path, options, message):
    with pytest.raises(fedge.FedgeError, match=message):
        fedge.init(clinic(tmp_path, 2), **options)
