import re

import pytest

import toys
from fedge_core.errors import JobError
from fedge_core.job_file import load_job


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.toml").write_text(toys.JOB)
    return tmp_path / "job.toml"


def test_the_shared_hapt_job_is_valid(shared):
    job = load_job(shared / "jobs" / "hapt.toml")
    assert (job.data.sample_shape, job.training.rounds, len(job.evaluation.holdout)) == ((6, 128), 60, 9)


def test_an_override_is_read_as_toml_and_a_bare_word_as_text(path):
    overrides = ["training.lr=0.5", "training.schedule=paced", 'evaluation.holdout=["a", "b"]', "model.args.kernel=3"]
    job = load_job(path, [*overrides, "seed = 7"])
    assert (job.training.lr, job.training.schedule, job.evaluation.holdout, job.seed) == (0.5, "paced", ("a", "b"), 7)
    assert job.model.args == {"widths": [8, 16], "kernel": 3}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.round=3", 'unknown key "training.round"; did you mean "training.rounds"?'),
        ("trainig.rounds=3", 'unknown key "trainig"; did you mean "training"?'),
        ("rounds=3", 'unknown key "rounds"; did you mean "training.rounds"?'),
        ("training.window=3", 'did you mean "data.window"?'),
        ("training.learning_rate=0.1", 'did you mean "training.lr"?'),
        ("training.schedule=synk", 'training.schedule cannot be "synk"; choose from paced, async, sync'),
        ("training.lr_decay=x", 'training.lr_decay cannot be "x"; choose from'),
        ("training.rounds=ten", "training.rounds: expected a whole number, got text"),
        ("training.rounds=-1", "training.rounds: expected a whole number >= 0"),
        ("training.lr=nan", "training.lr: expected a number"),
        ("evaluation.holdout=a", 'evaluation.holdout: expected a list such as ["a", "b"], got text'),
        ('data.classes=["a", "A"]', '"a" appears 2 times in data.classes'),
        ('data.classes=["caf\u00e9 one", "cafe\u0301  one"]', "appears 2 times in data.classes"),
        ("data.label=a", '"a" appears 2 times in data.channels and data.label'),
        ("data.kind=arrays", 'data.shape is needed when data.kind is "arrays"'),
        ("data.window=999999999", "has more than 16777216 values"),
        ("model.name=net.py", 'as in "net.py:Net"'),
        ("training", "--set takes section.key=VALUE"),
        ("name.x=1", '"name" is not a section'),
    ],
)
def test_a_mistake_is_named_with_its_cure(path, override, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load_job(path, [override])


def test_a_missing_key_is_named(path):
    path.write_text("[data]\nwindow = 3\n")
    with pytest.raises(JobError, match=r"data\.classes is missing"):
        load_job(path)


def test_bad_toml_gives_its_line(path):
    path.write_text("seed = 1\nname = hapt\n")
    with pytest.raises(JobError, match="line 2"):
        load_job(path)


def test_a_file_saved_by_notepad_is_the_same_job(path):
    clean = load_job(path)
    path.write_bytes(toys.JOB.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_job(path) == clean


def test_files_are_found_from_the_job_and_overrides_from_the_current_folder(path, tmp_path, monkeypatch):
    path.write_text(toys.JOB.replace('"cnn1d"', '"nets/a.py:Net"'))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    model = load_job("../job.toml", ["model.weights=w.pt"]).model
    assert (model.name, model.weights) == (f"{tmp_path}/nets/a.py:Net", f"{tmp_path}/elsewhere/w.pt")
