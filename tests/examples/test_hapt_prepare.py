import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import onnx.parser
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "hapt"

RAW = {
    "acc_exp01_user01.txt": "0.91805559 -0.1124999 1\n2 2 2\n3 3 3\n4 4 4\n",
    "gyro_exp01_user01.txt": "-5.4977e-002 0 1\n5 5 5\n6 6 6\n7 7 7\n",
    "acc_exp03_user02.txt": "1 2 3\n",
    "gyro_exp03_user02.txt": "4 5 6\n",
    "labels.txt": "1 1 5 2 3\n1 1 7 4 4\n3 2 1 1 1\n",
}
HEADER = "acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z,activity\n"
PREPARED = {
    "subject01/recording01.csv": HEADER
    + "0.918,-0.112,1.000,-0.055,0.000,1.000,\n"
    + "2.000,2.000,2.000,5.000,5.000,5.000,standing\n"
    + "3.000,3.000,3.000,6.000,6.000,6.000,standing\n"
    + "4.000,4.000,4.000,7.000,7.000,7.000,\n",
    "subject02/recording03.csv": HEADER + "1.000,2.000,3.000,4.000,5.000,6.000,walking\n",
}


def prepare(download, output):
    return subprocess.run([sys.executable, EXAMPLE / "prepare.py", download, output], capture_output=True, text=True)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("inside", ["RawData", "HAPT Data Set/RawData"])
def test_sensors_and_labels_are_joined_for_each_subject(tmp_path, zipped, inside):
    download, output = tmp_path / "download", tmp_path / "data"
    (download / inside).mkdir(parents=True)
    for name, text in RAW.items():
        (download / inside / name).write_text(text, newline="\r\n")
    result = prepare(shutil.make_archive(download, "zip", download) if zipped else download, output)
    assert "2 recordings of 2 subjects" in result.stdout
    assert {path.relative_to(output).as_posix(): path.read_text() for path in output.glob("*/*")} == PREPARED


def test_another_download_is_refused_in_one_line(tmp_path):
    result = prepare(tmp_path, tmp_path / "data")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "no RawData/labels.txt" in line


def test_only_held_out_windows_are_scored(tmp_path):
    # The model votes for the class whose channel is largest.
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        vote (float[n, 6, 128] x) => (float[n, 6] y) { y = ReduceMean<axes = [2], keepdims = 0>(x) }
    """)
    onnx.save(model, tmp_path / "model.onnx")
    rows = "1,0,0,0,0,0,walking\n" * 192 + "1,0,0,0,0,0,\n" * 128 + "1,0,0,0,0,0,sitting\n" * 191
    for subject in range(1, 31):
        (tmp_path / f"subject{subject:02}").mkdir()
        (tmp_path / f"subject{subject:02}" / "recording01.csv").write_text(HEADER + rows)
    score = runpy.run_path(str(EXAMPLE / "score.py"))["score"]
    # Each of nine subjects has two windows of walking and one of sitting.
    assert score(tmp_path / "model.onnx", tmp_path) == (18, 27)
