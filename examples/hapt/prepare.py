"""Turn UCI's HAPT download into one folder of CSV recordings for each subject."""

import argparse
import re
import sys
import zipfile
from pathlib import Path

import numpy as np

HEADER = "acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z,activity"
# UCI's activities 7 to 12 are the brief transitions between postures, which stay unlabelled.
ACTIVITIES = {1: "walking", 2: "walking_upstairs", 3: "walking_downstairs", 4: "sitting", 5: "standing", 6: "laying"}
ACCELEROMETER_FILE = re.compile(r"acc_exp(\d+)_user(\d+)\.txt")

Entry = Path | zipfile.Path


def prepare(download: Path, output: Path) -> list[Path]:
    """Writes output/subjectNN/recordingNN.csv from the zip or its unpacked folder, and returns the files written."""
    if download.is_dir():
        return convert(download, output)
    with zipfile.ZipFile(download) as archive:
        return convert(zipfile.Path(archive), output)


def convert(root: Entry, output: Path) -> list[Path]:
    raw = find_raw_data(root)
    if raw is None:
        raise ValueError("there is no RawData/labels.txt in it; this example needs UCI data set 341, not 240")
    spans = read_numbers(raw / "labels.txt").astype(int)
    written = []
    for name in sorted(entry.name for entry in raw.iterdir()):
        if match := ACCELEROMETER_FILE.fullmatch(name):
            experiment, subject = map(int, match.groups())
            motion = np.hstack([read_numbers(raw / name), read_numbers(raw / name.replace("acc", "gyro"))])
            path = output / f"subject{subject:02}" / f"recording{experiment:02}.csv"
            write_recording(path, motion, spans[spans[:, 0] == experiment])
            written.append(path)
    return written


def find_raw_data(folder: Entry) -> Entry | None:
    if (folder / "labels.txt").is_file():
        return folder
    return next(filter(None, (find_raw_data(entry) for entry in folder.iterdir() if entry.is_dir())), None)


def read_numbers(file: Entry) -> np.ndarray:
    return np.loadtxt(file.read_text().splitlines(), ndmin=2)


def write_recording(path: Path, motion: np.ndarray, spans: np.ndarray) -> None:
    labels = np.full(len(motion), "", object)
    # UCI counts rows from 1, and a span includes its last row.
    for _experiment, _subject, activity, first, last in spans:
        labels[first - 1 : last] = ACTIVITIES.get(activity, "")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack([motion, labels]), fmt="%.3f," * 6 + "%s", header=HEADER, comments="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", type=Path, help="UCI's zip file, or the folder it was unpacked into")
    parser.add_argument("output", type=Path, nargs="?", default=Path("data"), help="where to write (default: data)")
    arguments = parser.parse_args()
    try:
        written = prepare(arguments.download, arguments.output)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"cannot prepare {arguments.download}: {error}")
    subjects = {path.parent for path in written}
    print(f"wrote {len(written)} recordings of {len(subjects)} subjects to {arguments.output}")


if __name__ == "__main__":
    main()
